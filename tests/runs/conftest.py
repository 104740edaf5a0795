import pytest

from softmmp_torch.runs import figures


@pytest.fixture
def no_pictures(monkeypatch):
    """They take longer than a quick run's training."""
    monkeypatch.setattr(figures, "of_evaluation", lambda *_: {})
    monkeypatch.setattr(figures, "of_code", lambda *_: {})
    monkeypatch.setattr(figures, "save_all", lambda *_: None)
