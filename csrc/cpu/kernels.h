// The entry points of one instruction set.
#pragma once

#include "api.h"

namespace fastmlr::FASTMLR_ISA {

void stress(const Stress&, Context&);
// `stress` hands over points of up to this width, where direct differences beat the products.
constexpr int kNarrow = 4;
void narrow_stress(const Stress&, Context&);
void dcca(const Dcca&, Context&);
void nearest(const Nearest&, Context&);
void prior(const Prior&, Context&);
void prior_backward(const PriorBackward&, Context&);
void propagate(const Propagate&, Context&);
void edge_gradient(const EdgeGradient&, Context&);
void radii(const Radii&, Context&);
double multiply_add(int threads, int64_t rounds);

}  // namespace fastmlr::FASTMLR_ISA
