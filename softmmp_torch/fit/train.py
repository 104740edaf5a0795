"""The third stage: the optimizer trains every fold's head, and validation picks the iterate."""

from dataclasses import dataclass

from softmmp_torch.data.folds import Folds
from softmmp_torch.decisions.chain import Network
from softmmp_torch.fit.family import Family
from softmmp_torch.fit.prepare import Prepared
from softmmp_torch.fit.select import Selected
from softmmp_torch.progress import Callback, train_in_rounds
from softmmp_torch.training.rounds import Resume, Rounds, Schedule, Trainer


@dataclass(frozen=True)
class Trained:
    """Every fold's head at the iterate that is kept, and how the training went."""

    selected: Selected
    networks: list[Network]
    history: list[dict[str, float]]
    spent: list[dict[str, float]]
    n_iter: int
    best_iteration: int


def train(
    prepared: Prepared,
    selected: Selected,
    family: Family,
    schedule: Schedule,
    callback: Callback | None = None,
    resume: Resume | None = None,
) -> Trained:
    """Train in rounds, and give `callback` the progress after each."""
    folds = selected.maps.folds
    trainer = family.trainer(folds, selected.start, prepared.seed)
    rounds, n_iter = run_rounds(prepared, trainer, folds, schedule, callback, resume)

    states = (trainer.network(rounds.kept.model, fold) for fold in range(folds.n_folds))
    networks = [family.load_network(tensors, settings) for tensors, settings in states]
    history, spent = rounds.records()
    return Trained(selected, networks, history, spent, n_iter, int(rounds.kept.iteration))


def run_rounds(
    prepared: Prepared,
    trainer: Trainer,
    folds: Folds,
    schedule: Schedule,
    callback: Callback | None,
    resume: Resume | None,
) -> tuple[Rounds, int]:
    """Drive a trainer to its end. Returns the finished rounds, and the count of iterations."""
    class_names = list(map(str, prepared.examples.classes))
    rounds = Rounds(trainer, folds, schedule, prepared.seed, class_names)
    done = rounds.restore(resume) if resume else 0
    end = train_in_rounds(rounds, schedule.check_every, callback, done)
    return rounds, end.iteration
