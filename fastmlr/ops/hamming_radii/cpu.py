from fastmlr.ops._runtime.cpu import module

hamming_radii = module.hamming_radii
