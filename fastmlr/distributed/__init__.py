"""An output layer whose labels are divided among the processes of `torch.distributed`."""

from fastmlr.distributed._models import clip_grad_norm_, data_parallel, whole_state_dict
from fastmlr.distributed._sharded_linear_loss import ShardedLinearLoss

__all__ = ["ShardedLinearLoss", "clip_grad_norm_", "data_parallel", "whole_state_dict"]
