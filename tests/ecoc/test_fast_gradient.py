import torch

from softmmp_torch.ecoc.fast_gradient import TrainedNetworks
from softmmp_torch.nn.ecoc_head import parallel_networks


def test_the_written_gradient_is_autograds():
    x, slope = torch.randn(20, 5), torch.randn(3, 20)
    layers = [torch.randn(shape, requires_grad=True) for shape in ((3, 4, 5), (3, 4), (3, 4), (3,))]
    fast, plain = TrainedNetworks.apply(x[None], *layers), parallel_networks(x, *layers, hard=False)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, layers, slope) for each in (fast, plain)))
