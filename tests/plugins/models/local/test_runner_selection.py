"""The check that guards the GPU runner."""

import pytest

from si2ca._plugins.models.local.engine.runner_selection import check_runner
from si2ca._plugins.models.local.engine.runners import PagedRunner, SequentialRunner
from support.tiny_models import save_tiny_model


class StaleDecodeRunner(PagedRunner):
    """Repeats its first decoding step, like a CUDA graph whose inputs are not updated."""

    first_decode_logits = None

    def compute_logits(self, tokens, spans, logits_indices):
        logits = super().compute_logits(tokens, spans, logits_indices)
        if len(tokens) == 1 and self.first_decode_logits is None:
            self.first_decode_logits = logits
        return self.first_decode_logits if len(tokens) == 1 else logits


def test_check_accepts_only_a_runner_with_the_reference_logits(tmp_path):
    model, reference_model = (save_tiny_model(tmp_path)[0] for _ in range(2))
    check_runner(PagedRunner(model, 1e6), SequentialRunner(reference_model))
    with pytest.raises(ValueError, match="relative error"):
        check_runner(StaleDecodeRunner(model, 1e6), SequentialRunner(reference_model))
