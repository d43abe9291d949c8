import pytest
import torch

from si2ca._plugins.models.local.engine.weight_packing import convert_weights


@pytest.mark.parametrize("saved_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [1e-7, 1e-4, 0.02, 1e4])
@pytest.mark.parametrize("row_count", [0, 1, 37])
def test_packed_layer_has_float32_precision(saved_dtype, scale, row_count):
    torch.manual_seed(0)
    layer = torch.nn.Linear(200, 130).requires_grad_(False)
    layer.weight.copy_((torch.randn(130, 200) * scale).to(saved_dtype))
    layer.bias.mul_(scale)
    if saved_dtype != torch.float16:
        # At the largest scale, this value overflows float16.
        layer.weight[-1, -1] = torch.tensor(16 * scale).to(saved_dtype)
    inputs = torch.randn(1, row_count, 200)
    expected = inputs.double() @ layer.weight.double().T + layer.bias
    layer.device = layer.weight.device

    convert_weights(layer, torch.float32, keep_originals=False)
    torch.testing.assert_close(layer(inputs).double(), expected, rtol=0, atol=1e-4 * scale)
