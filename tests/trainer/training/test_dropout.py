import pytest
import torch

from peerloom.trainer.training.dropout import QuickDropout, quicken_dropout


@pytest.mark.parametrize("share", [0.0, 0.01, 0.3, 0.9])
def test_quick_dropout_drops_its_share_independently_and_keeps_the_mean(share):
    torch.manual_seed(0)
    network, ones = torch.nn.Sequential(torch.nn.Dropout(share)), torch.ones(50_001, 4)
    quicken_dropout(network)
    assert type(network[0]) is QuickDropout
    values = network(ones)
    dropped = (values == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([share] * 4, abs=0.01)
    assert (dropped[:, 0] * dropped[:, 3]).mean() == pytest.approx(share**2, abs=0.01)
    assert values.mean() == pytest.approx(1, abs=0.03)
    assert network.eval()(ones).equal(ones)
