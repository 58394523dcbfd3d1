#include "kernels.h"

namespace fastmlr::FASTMLR_ISA {

const Kernels kernels{stress,    dcca,          nearest, prior,       prior_backward,
                      propagate, edge_gradient, radii,   multiply_add};

}
