"""From a run's trained networks to its model: the baselines, the ensemble and the class weights.

Everything is chosen on validation nodes. Test labels are read only by `Judge.scores`, for the report.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data

from sparsegnn.train import baselines
from sparsegnn.train.ensemble import Ensemble, Vote, tally
from sparsegnn.train.features import one_hot
from sparsegnn.train.judge import Judge, Scores
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.propagation import Propagation
from sparsegnn.train.training_graph import TrainingGraph
from sparsegnn.train.trials import Outcome

ROUNDS = 10  # of the greedy choice; a vote's weight is a multiple of one over this
FIRST_ROUNDS = 3  # go to the best candidates, one each, which steadies a choice made on few nodes
SHARPNESSES = torch.logspace(-0.6, 0.6, 13, dtype=torch.float32).tolist()
CORRECTIONS = (0.0, 1.0, 2.0)
SMOOTHINGS = (0.0, 0.2, 0.5, 0.8)
SMOOTHED_MODELS = 3
COMPARED_NUMBERS = 2**20  # of each candidate's logits; more validation nodes are sampled


class _Candidate(NamedTuple):
    vote: Vote
    probabilities: Tensor  # [n, classes], on the compared validation nodes
    error: float


class Selection:
    """Holds one run's `models` and their `logits` [N, classes], and adds the baselines to them."""

    def __init__(
        self,
        data: Data,
        judge: Judge,
        propagation: Propagation,
        models: list[NodeClassifier],
        logits: list[Tensor],
    ) -> None:
        self.data = data
        self.judge = judge
        self.propagation = propagation
        self.models = list(models)
        self.logits = list(logits)
        self.prior = judge.prior
        self.baselines = {"label_propagation": baselines.label_propagation(propagation, judge)}
        self.baseline_scores = {"label_propagation": self.scores([self.baselines["label_propagation"]])}
        if data.x is not None:
            self.baselines["features_only"] = Vote(len(self.models))
            self.models.append(baselines.logistic_regression(data, judge))
            self.logits.append(baselines.linear_logits(self.models[-1], data, torch.arange(data.num_nodes)))
            self.baseline_scores["features_only"] = self.scores([self.baselines["features_only"]])
        step = max(1, len(judge.val_nodes) * judge.classes // COMPARED_NUMBERS)
        self.nodes = judge.val_nodes[::step]
        self.labels = judge.val_labels[::step]

    def answer(self, votes: Sequence[Vote]) -> Tensor:
        """The log-probabilities [N, classes] of `votes`. Those of training nodes may rest on their own labels."""
        return tally(
            votes, self.logits.__getitem__, lambda: self.propagation, self.judge.train_labels, self.prior
        )

    def scores(self, votes: Sequence[Vote]) -> Scores:
        """The scores of `votes`."""
        return self.judge.scores(self.answer(votes))

    def named_model(self, run: int, trials: list[int]) -> tuple[Outcome, NodeClassifier | Ensemble]:
        """The first model as it is. `trials` are the models' places in the job.

        One that reads more than the features becomes an ensemble of one vote, which holds what it reads.
        """
        trained = self.models[: len(trials)]
        if len(trained) == 1 and not trained[0].recipe.has_context:
            return Outcome(run, trials[0], *self._decided(self.logits[0]), self.baseline_scores), trained[0]
        label_free = [Vote(place) for place, model in enumerate(trained) if not model.knows_nodes]
        return self._concluded(run, trials, 0, [Vote(0)], label_free)

    def best_ensemble(self, run: int, trials: list[int], use_labels: bool) -> tuple[Outcome, Ensemble]:
        """The best mix of the models and the baselines. `trials` are the models' places in the job."""
        votes, label_free = self._best_votes(use_labels)
        networks = [vote.model for vote in votes if vote.model is not None and vote.model < len(trials)]
        first = (
            networks[0]
            if networks
            else max(range(len(trials)), key=lambda model: self.scores([Vote(model)]).val)
        )
        least_accuracy = max(scores.val for scores in self.baseline_scores.values())
        return self._concluded(run, trials, first, votes, label_free, least_accuracy)

    def _concluded(
        self,
        run: int,
        trials: list[int],
        first: int,
        votes: list[Vote],
        label_free: list[Vote],
        least_accuracy: float = 0.0,
    ) -> tuple[Outcome, Ensemble]:
        ensemble = self._ensemble(votes, label_free, first)
        outcome = Outcome(
            run, trials[first], *self._decided(self.answer(votes), least_accuracy), self.baseline_scores
        )
        outcome.members = [(vote.name(self.models), vote.weight) for vote in votes]
        if label_free and ensemble.knows_nodes:
            outcome.label_free, outcome.label_free_weights = self._decided(self.answer(label_free))
        return outcome, ensemble

    def _decided(self, logits: Tensor, least_accuracy: float = 0.0) -> tuple[Scores, list[float]]:
        """The scores of `logits` [N, classes] under the class weights that suit them, and those weights."""
        offsets = self.judge.offsets(logits[self.judge.val_nodes], least_accuracy)
        return self.judge.scores(logits, offsets), offsets.double().exp().tolist()

    def _best_votes(self, use_labels: bool) -> tuple[list[Vote], list[Vote]]:
        """The best mix of all candidates, and that of those which need neither labels nor ids.

        Neither scores below a baseline of its kind on validation.
        """
        plain = [self._candidate(Vote(model), logits[self.nodes]) for model, logits in enumerate(self.logits)]
        anonymous = [
            candidate for candidate, model in zip(plain, self.models, strict=True) if not model.knows_nodes
        ]
        features_only = [name for name in self.baselines if name != "label_propagation"]
        label_free = self._at_least(self._mix(anonymous), features_only) if anonymous else []
        if not use_labels:
            return self._at_least(self._mix(plain), features_only), label_free
        spread = self.baselines["label_propagation"]
        unlabelled = [plain[place] for place, model in enumerate(self.models) if not model.recipe.label_rate]
        unlabelled.sort(key=lambda candidate: candidate.error)
        smoothed = [self._smoothed(candidate) for candidate in unlabelled[:SMOOTHED_MODELS]]
        candidates = [
            *plain,
            *(candidate for candidate in smoothed if candidate.vote.propagates),
            self._candidate(spread, self.answer([spread])[self.nodes]),
        ]
        return self._at_least(self._mix(candidates), list(self.baselines)), label_free

    def _ensemble(self, votes: list[Vote], label_free: list[Vote], first: int) -> Ensemble:
        """The ensemble of the model `first` and those that the votes name."""
        named = [vote.model for vote in (*votes, *label_free) if vote.model is not None]
        kept = list(dict.fromkeys([first, *named]))

        def renumbered(votes: list[Vote]) -> list[Vote]:
            return [
                vote if vote.model is None else vote._replace(model=kept.index(vote.model)) for vote in votes
            ]

        known = TrainingGraph.of(self.data, self.judge.train_labels, self.prior)
        return Ensemble(
            [self.models[model] for model in kept], renumbered(votes), renumbered(label_free), known
        )

    def _candidate(self, vote: Vote, logits: Tensor) -> _Candidate:
        """`vote` at the temperature that suits its `logits` [n, classes] best."""
        sharpness = min(
            SHARPNESSES, key=lambda sharpness: float(cross_entropy(sharpness * logits, self.labels))
        )
        probabilities = (sharpness * logits).softmax(1)
        return _Candidate(vote._replace(sharpness=sharpness), probabilities, self._error(probabilities))

    def _error(self, probabilities: Tensor) -> float:
        """The Brier score. Unlike accuracy it moves smoothly, and unlike the log loss no one node can rule it."""
        return float((probabilities - one_hot(self.labels, self.judge.classes).float()).square().sum())

    def _smoothed(self, plain: _Candidate) -> _Candidate:
        """The best correct-and-smooth of a network's answer, which may be to leave it as it is."""
        model = plain.vote.model
        assert model is not None
        tried = [plain]
        for correct in CORRECTIONS:
            corrected = self.propagation.corrected(
                self.logits[model].softmax(1), self.judge.train_labels, correct
            )
            answers = self.propagation.smoothed(corrected, self.prior, SMOOTHINGS, self.nodes)
            for alpha, logits in zip(SMOOTHINGS, answers, strict=True):
                if correct or alpha:
                    tried.append(self._candidate(Vote(model, correct, alpha), logits))
        return min(tried, key=lambda candidate: candidate.error)

    def _mix(self, candidates: list[_Candidate]) -> list[Vote]:
        """Greedy selection with replacement (Caruana et al. 2004). The heaviest vote comes first."""
        chosen = sorted(candidates, key=lambda candidate: candidate.error)[:FIRST_ROUNDS]
        while len(chosen) < ROUNDS:
            total = torch.stack([candidate.probabilities for candidate in chosen]).sum(0)
            errors = [self._error((total + other.probabilities) / (len(chosen) + 1)) for other in candidates]
            chosen.append(candidates[errors.index(min(errors))])
        counts = Counter(candidate.vote for candidate in chosen)
        return [vote._replace(weight=count / ROUNDS) for vote, count in counts.most_common()]

    def _at_least(self, votes: list[Vote], rivals: list[str]) -> list[Vote]:
        """`votes`, with as much of the best of the baselines `rivals` mixed in as it takes to score as well."""
        if not rivals:
            return votes
        name = max(rivals, key=lambda name: self.baseline_scores[name].val)
        baseline = self.baselines[name]
        calibrated = self._candidate(baseline, self.answer([baseline])[self.nodes]).vote
        for share in (0.0, 0.25, 0.5, 0.75):
            weights = Counter({vote._replace(weight=1.0): vote.weight * (1 - share) for vote in votes})
            weights.update({calibrated: share})
            mixed = [vote._replace(weight=weight) for vote, weight in weights.most_common() if weight]
            if self.scores(mixed).val >= self.baseline_scores[name].val:
                return mixed
        return [baseline]
