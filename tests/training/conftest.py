import pytest
from trl import SFTTrainer


@pytest.fixture
def sft_rows(monkeypatch):
    """The ids and labels that reach TRL's loss, padding included."""
    rows, compute_loss = [], SFTTrainer.compute_loss

    def watched(self, model, inputs, *args, **options):
        rows.extend(zip(inputs["input_ids"].tolist(), inputs["labels"].tolist(), strict=True))
        return compute_loss(self, model, inputs, *args, **options)

    monkeypatch.setattr(SFTTrainer, "compute_loss", watched)
    return rows
