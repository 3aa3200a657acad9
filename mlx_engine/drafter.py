"""Decides, for each pass, which sequences run which guesses.

A guess is kept only if it equals the token that is sampled there, so nothing here can change a reply.
"""

from typing import cast

from mlx_engine.decode.sampling import Row
from mlx_engine.draft.costs import PassCosts
from mlx_engine.draft.guesses import LONGEST_DRAFT, Offer, Rate
from mlx_engine.generation import Generation
from mlx_engine.model.draft_model import DraftModel, DraftRequest, PairedKV

_PATIENCE = 8  # tokens for which a grammar that has forced text is expected to force more
_MODEL_PRIOR = 0.7
_MODEL_RETRY_PASSES = 200  # a draft model that was turned off is not scored, so it gets another chance
_UNFILLED = -1


class Drafter:
    def __init__(self, model: DraftModel | None) -> None:
        self._model = model
        self._model_rate = Rate(_MODEL_PRIOR)
        self._free_costs, self._model_costs = PassCosts(), PassCosts()
        self._modelled: dict[Generation, tuple[int, list[int]]] = {}  # the last guesses, and where they start
        self._idle_passes = 0

    def expects_drafts(self, running: list[Generation]) -> bool:
        """Whether to give up the look-ahead and read the last tokens. It judges from one token behind."""
        chances = [
            (0.9,) * 3
            if generation.guesser and generation.guesser.tokens_since_forced < _PATIENCE
            else offer.chances[1:]
            for generation, offer in zip(running, self._free_offers(running), strict=True)
        ]
        return any(self._free_costs.best_lengths(chances)) or any(self._model_lengths(running))

    def propose(self, running: list[Generation]) -> None:
        """Sets each sequence's `draft`. Those of the draft model wait for `fill`, once they have room."""
        self._score_model()
        offers = self._free_offers(running)
        lengths = self._free_costs.best_lengths([offer.chances for offer in offers])
        modelled = self._model_lengths(running)
        # A free guess that is as likely as the model's wins: it saves the model's passes.
        is_free_likelier = any(
            n and offer.chances[0] >= self._model_rate.value for n, offer in zip(lengths, offers, strict=True)
        )
        for generation, offer, length, model_length in zip(running, offers, lengths, modelled, strict=True):
            if is_free_likelier or not any(modelled):
                generation.set_draft(offer.tokens[:length])
            elif (
                self._model and model_length and self._model.catch_up(cast(PairedKV, generation.kv), generation.tokens)
            ):
                generation.draft = [_UNFILLED] * min(model_length, generation.room_for_guesses)

    def fill(self, generations: list[Generation]) -> None:
        unfilled = [generation for generation in generations if _UNFILLED in generation.draft]
        if self._model is None or not unfilled:
            return
        requests = [
            DraftRequest(
                cast(PairedKV, g.kv),
                g.tokens,
                [Row(g.request.options, g.seed, g.length + i) for i in range(len(g.draft))],
            )
            for g in unfilled
        ]
        for generation, guesses in zip(unfilled, self._model.guess(requests), strict=True):
            generation.set_draft(guesses)
            self._modelled[generation] = (generation.length, guesses)

    def record(self, sequences: int, guesses: int, seconds: float) -> None:
        """Takes the time of a step that only decoded."""
        if not (guesses and self._modelled):
            self._free_costs.record(sequences, guesses, seconds)
        if not guesses or self._modelled:
            self._model_costs.record(sequences, guesses, seconds)
        self._idle_passes = 0 if self._modelled else self._idle_passes + 1
        if self._idle_passes == _MODEL_RETRY_PASSES:
            self._model_rate = Rate(_MODEL_PRIOR)
        self._score_model()

    def _score_model(self) -> None:
        for generation, (start, guesses) in self._modelled.items():
            # A reply stops at its first wrong guess, so only the guesses that were judged are scored.
            for guess, token in zip(guesses, generation.tokens[start:], strict=False):
                self._model_rate.record(guess == token)
        self._modelled.clear()

    def _free_offers(self, running: list[Generation]) -> list[Offer]:
        return [generation.guesser.offer() if generation.guesser else Offer() for generation in running]

    def _model_lengths(self, running: list[Generation]) -> list[int]:
        if self._model is None:
            return [0] * len(running)
        offer = Offer.of((), [self._model_rate.value] * LONGEST_DRAFT)
        return self._model_costs.best_lengths([offer.chances] * len(running))
