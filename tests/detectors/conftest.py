import pytest


@pytest.fixture(scope="module")
def float32():
    """Disable bfloat16, whose rounding differs between devices and batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cpu.get_capabilities", dict)
        patch.setattr("torch.cuda.is_bf16_supported", lambda **_: False)
        yield
