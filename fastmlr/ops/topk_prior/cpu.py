from fastmlr.ops._runtime.cpu import module

topk_prior = module.topk_prior
topk_prior_backward = module.topk_prior_backward
