from fastmlr.ops._runtime.cpu import module

dcca_penalty = module.dcca_penalty
