import pytest
import torch
from torch.nn.functional import binary_cross_entropy, leaky_relu

import fastmlr
from fastmlr import nn
from fastmlr.scpnet._objective import ObjectiveWithTeacher, PseudoLabelBank
from fastmlr.scpnet._setting_groups import AllSettings


@pytest.fixture
def batch():
    logits = (2 * torch.randn(6, 9, dtype=torch.float64)).requires_grad_()
    return logits, torch.rand(6, 9) < 0.4, torch.rand(6, 9) < 0.6


def prior(tau=None):
    return fastmlr.topk_prior(torch.rand(9, 5, dtype=torch.float64), 4, tau=tau)


def margin_term(x):
    return -((1 - (x - 1).sigmoid()) ** 2) * (x - 1).sigmoid().log()


def splc(x, p, y, known, relabel=True):
    flipped = ~known & (p > 0.6) & relabel
    rest = torch.where(flipped, -((1 - p) ** 2) * p.log(), -(p**2) * (1 - p).log())
    return torch.where(y & known, margin_term(x), rest)


def asl(x, p, y, known):
    shifted = (p - 0.05).clamp(min=0)
    negative = shifted.detach() ** 2 * (1 - shifted).log()
    return -torch.where(y, (1 - p).detach() * p.log(), negative) * known


def bce(p, target):
    return binary_cross_entropy(p, target.double(), reduction="none")


FORMULAS = {
    nn.SPLCLoss: splc,
    nn.AsymmetricLoss: asl,
    nn.HillLoss: lambda x, p, y, known: torch.where(y & known, margin_term(x), (1.5 - p) * p**2),
    nn.LSANLoss: lambda x, p, y, known: bce(p, 0.1 + 0.8 * (y & known).double()),
    nn.PartialBCELoss: lambda x, p, y, known: bce(p, y) * known,
}


def assert_same_with_gradient(ours, truth, x):
    torch.testing.assert_close(ours, truth)
    weights = torch.randn_like(truth)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (ours, truth)))


@pytest.mark.parametrize("loss", FORMULAS)
def test_label_loss_follows_its_formula(loss, batch):
    x, y, known = batch
    truth = FORMULAS[loss](x, x.sigmoid(), y, known)
    torch.testing.assert_close(loss()(x, y.float(), known), truth.mean())
    torch.testing.assert_close(loss(reduction="sum")(x, y.long(), known), truth.sum())
    assert_same_with_gradient(loss(reduction="none")(x, y, known), truth, x)


def test_splc_without_relabelling_or_a_mask(batch):
    x, y, known = batch
    loss = nn.SPLCLoss(reduction="none")
    first_epoch = splc(x, x.sigmoid(), y, known, relabel=False)
    torch.testing.assert_close(loss(x, y, known, relabel=False), first_epoch)
    torch.testing.assert_close(loss(x, y), splc(x, x.sigmoid(), y, y))


@pytest.mark.parametrize(
    "loss",
    [
        *(loss() for loss in FORMULAS),
        *(loss(gamma=gamma) for loss in (nn.SPLCLoss, nn.HillLoss) for gamma in (0, 0.5)),
        *(nn.AsymmetricLoss(gamma_positive=x, gamma_negative=x, clip=0) for x in (0, 0.5)),
        lambda x, y: nn.LargeLoss("reject")(x, y, epoch=2),
        lambda x, y: nn.GRLoss()(x, y, progress=1),
        lambda x, y: nn.ROLELoss(y, expected_positives=2)(x, torch.tensor([0])),
        lambda x, y: nn.ConsistencyLoss(2)(x, x.flip(1).sigmoid(), 0.5, y),
        lambda x, y: nn.DistillationLoss(fastmlr.topk_prior(torch.eye(4), 2))(x, y.half()),
    ],
)
def test_extreme_half_logits_stay_finite(loss):
    x = torch.tensor([[80, -80, 80, -80]], dtype=torch.float16, requires_grad=True)
    y = torch.tensor([[1, 1, 0, 0]])
    value = loss(x, y)
    value.backward()
    assert value.dtype == torch.float32
    assert value.isfinite()
    assert x.grad.isfinite().all()
    with torch.no_grad():
        loss(x, y)
        assert not torch.is_grad_enabled()


def test_a_mask_of_another_shape_is_refused(batch):
    with pytest.raises(ValueError, match=r"known must have shape \[6, 9\]"):
        nn.SPLCLoss()(batch[0], batch[1], batch[2][0])


def test_consistency_targets():
    teacher = torch.tensor([[0.9, 0.8, 0.7, 0.1], [0.9, 0.3, 0.1, 0.1], [0.4, 0.1, 0.1, 0.1]])
    targets = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]])
    known = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]])
    x = torch.randn(3, 4, dtype=torch.float64)
    losses = nn.ConsistencyLoss(2, reduction="none")(
        x, teacher, torch.full((4,), 0.5), targets, known
    )
    truth = bce(x.sigmoid()[:2], torch.tensor([[1, 0, 0, 1], [1, 0, 0, 0]]))
    torch.testing.assert_close(losses, torch.cat([truth, torch.zeros(1, 4)]))


def test_distillation_is_the_binary_kl_and_spares_the_teacher(batch):
    x, graph = batch[0], prior(tau=0.2)
    teacher = torch.rand_like(x).requires_grad_()
    q, p = teacher.detach() @ graph.to_dense().T, x.sigmoid()
    truth = q * (q / p).log() + (1 - q) * ((1 - q) / (1 - p)).log()
    assert_same_with_gradient(nn.DistillationLoss(graph, reduction="none")(x, teacher), truth, x)
    assert not nn.DistillationLoss(graph)(x.detach(), teacher).requires_grad


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_association_follows_its_formula(depth):
    graph, z = prior(), torch.randn(9, 6, dtype=torch.float64, requires_grad=True)
    module = nn.SemanticAssociation(graph, 6, depth=depth).double()
    *inner, last = module.parameters()
    assert [len(weight) for weight in inner] == [12] * (depth - 1)
    h = z
    for weight in inner:
        h = leaky_relu(graph.to_dense() @ h @ weight.T, 0.2)
    assert_same_with_gradient(module(z), z + graph.to_dense() @ h @ last.T, z)
    assert nn.SemanticAssociation(graph, 6, depth=depth, zero_init=True).double()(z).equal(z)


def test_thresholds_follow_the_observed_positives_and_each_images_latest_pseudo_labels():
    observed = torch.rand(10, 4) < torch.tensor([0, 0.2, 0.3, 0])
    bank, latest = PseudoLabelBank(observed, 2), torch.zeros(10, 4, dtype=torch.bool)
    for _ in range(12):
        counts = (latest | observed).sum(0)
        beta = (counts / max(counts.max(), 2 * 10 - counts.sum())).clamp(min=1 / 4)
        torch.testing.assert_close(bank.thresholds(), 0.95 * beta / (2 - beta))
        rows = torch.randperm(10)[:4]
        latest[rows] = (torch.rand(4, 4) < torch.tensor([0.9, 0.6, 0, 0])) & ~observed[rows]
        padding = torch.zeros(2, 4, dtype=torch.bool)
        entries = bank.entries(torch.cat([latest[rows], padding]))
        bank.update(torch.cat([rows, torch.tensor([10, 10])]), entries)


@pytest.mark.parametrize("logit", [-5.0, 5.0])
def test_an_observed_positive_counts_once_whatever_the_teacher_says(logit):
    photos = fastmlr.data.ImageSet("ab", ["x", "y", "z"], [[1, 0, 0]] * 2, [[1, 0, 0]] * 2)
    graph, rows = fastmlr.topk_prior(torch.eye(3), 2), torch.arange(2)
    objective = ObjectiveWithTeacher(photos, AllSettings.of({"kappa": 1}), graph)
    logits = torch.tensor([[logit, -5, -5]] * 2)
    objective.remember(rows, objective((logits,) * 3, rows, 0)[1])
    assert objective.bank.thresholds().tolist() == pytest.approx([0.95, 0.19, 0.19])
    assert objective.bank.counts.tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize(("mode", "count"), [("reject", 11), ("correct", 11), ("keep", 6)])
def test_large_loss_changes_the_batchs_highest_unknown_labels(batch, mode, count):
    x, y, known = batch
    loss, plain = nn.LargeLoss(mode, share=0.1, reduction="none"), bce(x.sigmoid(), y & known)
    torch.testing.assert_close(loss(x, y, known, epoch=1), plain)
    chosen = ~known & (x >= x[~known].sort().values[-count])  # ⌈0.1 · 54 · 2⌉ and ⌈0.1 · 54⌉
    assert loss.suspects(x, y, known, epoch=3).equal(chosen)
    truth = torch.where(chosen, -x.sigmoid().log() * (mode != "reject"), plain)
    assert_same_with_gradient(loss(x, y, known, epoch=3), truth, x)


def test_large_loss_counts_exactly_and_never_doubts_a_known_label(batch):
    x, y, known = batch
    assert nn.LargeLoss(share=0.5).suspects(x, y, known, epoch=9).equal(~known)
    assert not nn.LargeLoss().suspects(x, y, torch.ones_like(y), epoch=9).any()
    row = torch.arange(100.0)[None]
    assert nn.LargeLoss(share=0.07).suspects(row, 0 * row, epoch=2).sum() == 7  # 7.000000000000001


@pytest.mark.parametrize(("progress", "w", "mean", "s"), [(0, 0, 0.5, 2), (0.5, 1, 0.65, 1.25)])
def test_gr_loss_follows_its_formula(batch, progress, w, mean, s):
    x, y, known = batch
    p, fixed = x.sigmoid(), x.sigmoid().detach()
    k, v = (w * fixed - 2).sigmoid(), (-((fixed - mean) ** 2) / (2 * s**2)).exp()
    truth = torch.where(known, bce(p, y), v * (k * (1 - p**0.01) / 0.01 + (1 - k) * p))
    ours = nn.GRLoss(reduction="none")(x, y, known, progress=progress)
    assert_same_with_gradient(ours, truth, x)


def test_role_follows_its_formula(batch):
    x, rows, observed = batch[0], torch.tensor([7, 0, 3, 4, 1, 2]), torch.rand(8, 9) < 0.2
    loss = nn.ROLELoss(observed.to_sparse(), expected_positives=2.5).double()
    table = loss.estimates.sigmoid()
    assert table[observed].tolist() == pytest.approx([0.995] * int(observed.sum()))
    assert 0.05 < (table[~observed] - 0.5).abs().max() <= 0.1

    def half(a, b):
        terms = -(observed[rows] * a.log()) + bce(a, b.detach())
        return terms.mean() + (a.sum(1).mean() - 2.5) ** 2 / 9**2

    truth = (half(x.sigmoid(), table[rows]) + half(table[rows], x.sigmoid())) / 2
    assert_same_with_gradient(loss(x, rows), truth, [x, loss.estimates])
    negative = nn.ROLELoss(torch.zeros(1, 1), torch.ones(1, 1), expected_positives=1)
    assert negative.estimates.sigmoid().item() == pytest.approx(0.005)


@pytest.mark.parametrize(
    "loss",
    [lambda x, y: nn.LargeLoss()(x, y, epoch=1), lambda x, y: nn.GRLoss()(x, y, progress=0.5)],
)
def test_soft_sparse_and_nan_targets(loss):
    x, soft = torch.tensor([[4.0, -4.0]]), torch.tensor([[0.95, 0.05]])
    assert loss(x, soft) == loss(x, soft.to_sparse()) == pytest.approx(0.218, abs=1e-3)
    assert loss(x, torch.tensor([[1, torch.nan]])).isnan()
