"""SCPNet's prompts and training step as they are written in plain PyTorch, with dense matrices."""

import copy

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import leaky_relu, logsigmoid, normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Prompts(nn.Module):
    """Every class's whole prompt: all 77 tokens, or with `cut` as many as the longest has."""

    def __init__(self, clip, tokenizer, names, cut):
        super().__init__()
        tokens = tokenizer([f"a photo of a {name}." for name in names])
        self.clip, self.ends = clip, tokens.argmax(1)
        self.embedded = clip.token_embedding(tokens[:, : self.ends.max() + 1 if cut else None])
        self.context = nn.Parameter(self.embedded[0, 1:5].clone())

    def forward(self):
        clip, (classes, length, _) = self.clip, self.embedded.shape
        context = self.context.expand(classes, -1, -1)
        x = torch.cat([self.embedded[:, :1], context, self.embedded[:, 5:]], dim=1)
        x = x + clip.positional_embedding[:length]
        x = clip.transformer(x, attn_mask=clip.attn_mask[:length, :length])
        return clip.ln_final(x[torch.arange(classes), self.ends]) @ clip.text_projection


class Step:
    """Starts from a copy of the weights in one of fastmlr's networks."""

    def __init__(self, network, prompts, positive):
        self.settings = settings = network.settings
        self.prompts, self.positive = prompts, positive
        trains = settings.tower.train_image_tower
        self.tower = copy.deepcopy(network.tower.trunk).train() if trains else nn.Identity()
        prior = network.prior.to(positive.device)
        self.prior, self.soft_prior = prior.to_dense(), prior.softmax(settings.graph.tau).to_dense()
        self.gcn = copy.deepcopy(nn.ModuleList(x.linear for x in network.association.layers))
        self.bias = copy.deepcopy(network.bias)
        weights = [*self.tower.parameters(), prompts.context, *self.gcn.parameters(), self.bias]
        self.weights = [x for x in weights if x.requires_grad]
        self.adam = torch.optim.Adam(self.weights, 1e-5, weight_decay=1e-4, fused=True)
        self.average = [x.detach().clone() for x in self.weights]
        self.update_average = get_ema_multi_avg_fn(0.99)  # one call for all the weights
        self.bank = positive.clone()

    def __call__(self, rows, views):
        """Returns the three terms of the loss."""
        settings, positive = self.settings, self.positive[rows]
        z = self.prompts()
        h = leaky_relu(self.gcn[0](self.prior @ z), 0.2)
        h = leaky_relu(self.prior @ self.gcn[1](h), 0.2)
        labels = normalize(z + self.prior @ self.gcn[2](h))

        images = normalize(self.tower(views.flatten(0, 1))).unflatten(0, views.shape[:2])
        weak, student, teacher = (settings.model.scale * images @ labels.T + self.bias).unbind(1)
        teacher = teacher.detach().sigmoid()
        x = torch.where(positive, weak - 1, torch.where(weak.sigmoid() > 0.6, weak, -weak))
        classification = -((1 - x.sigmoid()) ** 2 * logsigmoid(x)).sum()

        counts = self.bank.sum(0)
        unused = settings.objective.kappa * len(self.bank) - counts.sum()
        beta = (counts / torch.maximum(counts.max(), unused)).clamp(min=1 / len(counts))
        best = torch.zeros_like(positive).scatter_(
            1, teacher.topk(settings.objective.kappa).indices, True
        )
        confident = best & (teacher >= 0.95 * beta / (2 - beta))
        self.bank[rows] = confident | positive
        used = confident.any(1, keepdim=True)
        consistency = bce(student, (confident | positive).float(), used.float(), reduction="sum")
        target = (teacher @ self.soft_prior.T).clamp(0, 1)
        entropy = torch.special.entr(target) + torch.special.entr(1 - target)
        distillation = ((bce(student, target, reduction="none") - entropy) * used).sum()

        terms = torch.stack(
            [
                classification,
                settings.objective.lambda_cst * consistency,
                settings.objective.lambda_dstl * distillation,
            ]
        )
        self.adam.zero_grad()
        terms.sum().backward()
        self.adam.step()
        self.update_average(self.average, self.weights, None)
        return terms.detach()
