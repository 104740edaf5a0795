import torch

from softmmp_torch.ecoc.networks import Batch, BatchLoss, Perceptrons
from softmmp_torch.nn.ecoc_head import bit_losses, parallel_networks
from softmmp_torch.optim.descent import Adam


def test_the_batch_loss_and_its_written_gradient_are_the_heads():
    networks = Perceptrons(features=5, hidden=4, weight_decay=0.1, optimizer=Adam())
    batch = Batch(torch.randn(2, 20, 5), torch.rand(6, 20) * 2 - 1, torch.rand(6, 20))
    x = torch.randn(6, 29, requires_grad=True)
    by_fold = zip(batch.x, x.split(3), strict=True)
    activations = torch.cat(
        [parallel_networks(z, *networks.layers(own), hard=False) for z, own in by_fold]
    )
    plain = (bit_losses(activations, batch.targets) * batch.weights).mean(1) + 0.1 * x.square().sum(
        1
    )

    loss = BatchLoss(networks, batch)
    torch.testing.assert_close(loss(torch.stack([0 * x, x], dim=1))[:, 1], plain)
    torch.testing.assert_close(loss.gradient(x.detach()), torch.autograd.grad(plain.sum(), x)[0])
