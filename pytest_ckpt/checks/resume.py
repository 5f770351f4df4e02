"""The judge of a resume, for routes and scripts: hold a restart against the run that was not interrupted.

Every part is judged on its own evidence, so that one that is lost does not hide another.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

from pytest_ckpt.checks.counterparts import in_the_terms_of
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.losses import (
    ACCUMULATED,
    ALSO_THE_POSITION,
    AS_THEN,
    BUFFERS_BY_RANK,
    LAYERS_RATE,
    LOST_BUFFERS,
    MORE_PASSES,
    NO_MASTERS,
    NO_OPTIMIZER,
    OTHER_INPUTS,
    OTHER_PARAMETERS,
    RANDOM,
    SAVE_POSITION,
    SAVE_SCHEDULE,
    SAVE_WEIGHTS,
    UNSEEN,
    Loss,
    how_far,
    narrowed,
    of_freezing,
    of_mode,
    of_object,
    of_optimizer,
)
from pytest_ckpt.checks.timelines import Differing, Timeline, differing, same, unlike
from pytest_ckpt.checks.variables import Variables
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.recording.held import Held, Stateful
from pytest_ckpt.recording.training import (
    BUFFERS,
    LAYERS,
    LOSS,
    MASTERS,
    RESULT,
    SETTINGS,
    SKIPPED,
    Batch,
    Part,
    optimizer_of,
)


@dataclass(frozen=True, eq=False)
class Resumption:
    """A restart beside its reference, with the steps of both numbered alike."""

    ours: Timeline
    reference: Timeline

    @cached_property
    def numbers(self) -> list[int]:
        return [number for number in self.ours.steps if number in self.reference.steps]

    @property
    def first(self) -> int:
        return self.numbers[0]

    def differing(self, number: int, part: str) -> Differing:
        return differing(self.ours.steps[number], self.reference.steps[number], part)

    def ranks(self, number: int, part: str) -> list[int]:
        pairs = enumerate(zip(self.ours.steps[number], self.reference.steps[number], strict=True))
        return [rank for rank, (ours, theirs) in pairs if differing([ours], [theirs], part)]

    @cached_property
    def divergence(self) -> int | None:
        """The first step that starts from, or leads to, other values."""
        parts = (Part.WEIGHTS, Part.OPTIMIZER, MASTERS, RESULT)
        return next((n for n in self.numbers if any(self.differing(n, part) for part in parts)), None)

    @cached_property
    def noise(self) -> str:
        """For two uninterrupted runs: where they first differ, if they do."""
        for number in self.numbers:
            for part in (Part.WEIGHTS, Part.DATA, RESULT):
                if self.differing(number, part):
                    return f"at step {number}, in the {part}"
        return ""

    @cached_property
    def losses(self) -> list[Loss]:
        if not self.numbers:
            return []
        objects = list(self._lost_objects())
        found = [*self._lost_weights(), *self._lost_optimizer(), *objects]
        if not any(Part.RATE in loss.parts for loss in objects):
            found += self._lost_rate(is_explained=bool(found))
        has_lost_scale = any(Part.SCALE in loss.parts for loss in objects)
        found += self._lost_order() if has_lost_scale else self._lost_data()
        found += [*self._lost_buffers(), *self._lost_rates_of_layers()]
        found += self._lost_random_state(found)
        found += self._left_frozen() if found else []
        if self.divergence is not None and all(loss.step > self.divergence for loss in found):
            found = [*self._unexplained(self.divergence), *(loss for loss in found if loss.at_load)]
        return found

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.ours, self.reference, self.first if self.numbers else -1)

    def drawn_otherwise(self, number: int) -> Differing:
        """The generators that differ at a step, less those that the reference never draws from."""
        found = self.differing(number, Part.RANDOM).items()
        return {name: pair for name, pair in found if pair[0] and self.reference.varies(Part.RANDOM, name)}

    def _loss(self, number: int, part: Part, values: Differing, advice: Advice, source: str = "") -> Loss:
        ranks = self.ranks(number, source or part)
        is_first = number == self.first
        return Loss(number, {part: list(values)}, how_far(values), advice, ranks, "", is_first, values)

    def _lost_weights(self) -> Iterator[Loss]:
        if values := self.differing(self.first, Part.WEIGHTS):
            cause = "The restart did not get the weights that the model had at the save."
            if narrow := narrowed(values):
                cause += f" The file holds a {narrow} cast of {next(iter(values.values()))[1].dtype} weights."
            elif average := self._average_among(values):
                cause += f" It has those of {average}, which is an average of them."
            yield self._loss(self.first, Part.WEIGHTS, values, (cause, SAVE_WEIGHTS))

    def _average_among(self, weights: Differing) -> str | None:
        """The average that the restart's weights are, as it is or after a cast."""
        for _, state in self._averages(self.reference.held.get((self.first, False), [])[:1]):
            pairs = {name: (now, state.values.get(name)) for name, (now, _) in weights.items()}
            if all(now == was for now, was in pairs.values()) or narrowed(pairs):
                return state.label
        return None

    def _lost_optimizer(self) -> Iterator[Loss]:
        """Each optimizer is judged at the first step that it takes part in, until which it is as loaded."""
        seen: set[str] = set()
        for number in self.numbers:
            found = {part: self.differing(number, part) for part in (Part.OPTIMIZER, MASTERS, SETTINGS)}
            for part, values in found.items():
                new = {name: pair for name, pair in values.items() if optimizer_of(name) not in seen}
                if new and not (part == MASTERS and self.differing(self.first, Part.WEIGHTS)):
                    advice = NO_MASTERS if part == MASTERS else of_optimizer(new)
                    if self.ours.steps[number][0].parts.get(MASTERS, {}).keys() - self.reference.steps[
                        number
                    ][0].parts.get(MASTERS, {}):
                        advice = OTHER_PARAMETERS
                    loss = replace(self._loss(number, Part.OPTIMIZER, new, advice, part), at_load=True)
                    yield self._with_its_rate(loss) if advice == NO_OPTIMIZER else loss
                    return
            parts = self.reference.steps[number][0].parts
            seen.update(optimizer_of(name) for part in (Part.RATE, *found) for name in parts.get(part, ()))

    def _with_its_rate(self, loss: Loss) -> Loss:
        """A schedule that was restored may go on from the rate of an optimizer that was not."""
        rates = self.differing(loss.step, Part.RATE)
        if not rates or any(Part.RATE in other.parts for other in self._lost_objects()):
            return loss
        return replace(loss, detail=f"{loss.detail}, and {how_far(rates)}", along=(Part.RATE,))

    def _lost_rate(self, is_explained: bool) -> Iterator[Loss]:
        """The rate is lost along with an optimizer that was not loaded at all, and may follow the loss."""
        if any(now is None for now, _ in self.differing(self.first, Part.OPTIMIZER).values()):
            return
        for number in self.numbers[:1] if is_explained else self.numbers:
            if values := self.differing(number, Part.RATE):
                now, was = next(iter(values.values()))
                cause = f"The learning rate is {now}, and was {was}. The schedule was not restored, "
                cause += "or not the count that it follows."
                yield self._loss(number, Part.RATE, values, (cause, SAVE_SCHEDULE))
            if values or number == self.divergence:
                return

    def _objects_at(self, moment: tuple[int, bool]) -> Iterator[tuple[int, str, Stateful, Stateful]]:
        pairs = zip(self.ours.held.get(moment, ()), self.reference.held.get(moment, ()), strict=False)
        for rank, (ours, theirs) in enumerate(pairs):
            shared = [key for key in theirs.objects if key in ours.objects]
            yield from ((rank, key, ours.objects[key], theirs.objects[key]) for key in shared)

    def _lost_objects(self, every: bool = False) -> Iterator[Loss]:
        """Those that the reference keeps up and that stay different. With `every`, all that differ at first.

        One that is equal again later, as a model is that each evaluation fills, was no state.
        """
        found: dict[str, Loss] = {}
        for rank, key, ours, theirs in self._objects_at((self.first, False)):
            values = unlike(ours.values, theirs.values)
            if not every:
                values = {name: pair for name, pair in values.items() if self._is_kept_up(rank, key, name)}
            if values and (every or not (self._heals(key, theirs) or self._is_excused(key, ours))):
                initial = next(iter(self.reference.states(key, rank).values()))
                is_anew = initial is not None and not unlike(ours.values, initial.values)
                loss = found.get(key) or of_object(self.first, theirs, values, is_anew)
                # The tensors inside an object of the user's are also read by themselves.
                others = (each for name, each in found.items() if name != key and each.line == loss.line)
                if not (loss.line and loss.tensors and any(loss.tensors <= each.tensors for each in others)):
                    found[key] = replace(loss, ranks=[*loss.ranks, rank])
        yield from found.values()

    @property
    def refilled(self) -> set[str]:
        """As a spare model is by each evaluation, and the best one for as long as the scores improve."""
        return {
            key
            for _, key, ours, theirs in self._objects_at((self.first if self.numbers else -1, False))
            if theirs.part is Part.AVERAGE and unlike(ours.values, theirs.values) and self._heals(key, theirs)
        }

    def _is_excused(self, key: str, ours: Stateful) -> bool:
        """Whether it may have been loaded rightly, though it differs as the first step is taken."""
        first = self.reference.held[self.first, False][0].objects.get(key)
        # Each rank may have begun an average from weights of its own. Only the first rank's is saved.
        is_first_ranks = (
            first is not None and ours.part is Part.AVERAGE and not unlike(ours.values, first.values)
        )
        return is_first_ranks or key in self._fed_otherwise or (ours.part is Part.RATE and self._is_over(key))

    def _is_over(self, key: str) -> bool:
        """A warm-up moves with each step and then never again. It then counts only if the rate differs."""
        states = self.reference.states(key)
        moved = [step for step, state in states.items() if state != states.get(step - 1, state)]
        has_ended = moved[:2] == [2, 3] and moved[-1] <= min(self.first, max(states) - 2)
        return has_ended and not any(self.differing(number, Part.RATE) for number in self.numbers)

    @cached_property
    def _fed_otherwise(self) -> dict[str, Stateful]:
        """The objects that a forward pass updates, as it does a running centre, if that had another batch."""
        if not (self.numbers and self.differing(self.first, Part.DATA)):
            return {}
        moments = (self.first - 1, True), (self.first, False)
        saved, later = (self.reference.held.get(moment, [Held(0)])[0].objects for moment in moments)
        return {
            key: state
            for key, state in later.items()
            if state.part is Part.AVERAGE and key in saved and unlike(saved[key].values, state.values)
        }

    def _is_kept_up(self, rank: int, key: str, name: str) -> bool:
        states = self.reference.states(key, rank).values()
        values = [state.values.get(name) for state in states if state]
        changes = sum(not same(*pair) for pair in pairwise(values))
        # Once training has gone otherwise, a copy that is only filled now and then cannot be equal again.
        if self.divergence is not None and any(state and state.part is Part.AVERAGE for state in states):
            return changes >= max(len(values) - 2, 1)
        return changes > 0

    def _heals(self, key: str, state: Stateful) -> bool:
        """A score or a counter is equal again as soon as validation improves, and was lost all the same."""
        if state.part in (Part.VARIABLE, Part.SCALE) or "num_bad_epochs" in state.values:
            return False
        for moment in self.ours.held.keys() - {(self.first, False), (self.first - 1, True)}:
            pairs = [(ours, theirs) for _, name, ours, theirs in self._objects_at(moment) if name == key]
            if pairs and not any(unlike(ours.values, theirs.values) for ours, theirs in pairs):
                return True
        return False

    def _batches(self, timeline: Timeline, number: int) -> list[list[Batch]]:
        return [step.parts.get(Part.DATA, {}).get("batches", []) for step in timeline.steps[number]]

    def _lost_data(self) -> Iterator[Loss]:
        for number in self.numbers:
            ours, theirs = self._batches(self.ours, number), self._batches(self.reference, number)
            if not all(
                step.parts.get(Part.DATA) for run in (self.ours, self.reference) for step in run.steps[number]
            ):
                continue
            if len(ours[0]) != len(theirs[0]) and of_freezing(
                self.ours.steps[number], self.reference.steps[number]
            ):
                return  # A module that is frozen takes no part in the step.
            if self.differing(number, Part.WEIGHTS):  # One model may be fed what another has computed.
                if number == self.first and any(map(operator.eq, ours[0][1:], theirs[0][1:])):
                    return
                ours, theirs = [each[:1] for each in ours], [each[:1] for each in theirs]
                if ours != theirs and self._step_with_these_batches(number) is None and number > self.first:
                    return
            if ours != theirs:
                yield self._of_data(number)
                return

    def _lost_order(self) -> Iterator[Loss]:
        """The steps that a lost loss scale skips use up batches, so only their order can be compared."""

        def fed(run: Timeline, rank: int) -> list[Batch]:
            parts = [steps[rank].parts for number, steps in run.steps.items() if number >= self.first]
            return [
                batch
                for each in parts
                for batch in (
                    *each.get(SKIPPED, {}).get("batches", ()),
                    *each.get(Part.DATA, {}).get("batches", [])[:1],
                )
            ]

        for rank, step in enumerate(self.reference.steps[self.first]):
            ours, theirs = fed(self.ours, rank), fed(self.reference, rank)
            # The save may have come after any of the attempts that the reference skipped.
            starts = range(len(step.parts.get(SKIPPED, {}).get("batches", ())) + 1)
            if not any(all(map(operator.eq, ours, theirs[start:])) for start in starts):
                detail = "the batches come in another order than in the uninterrupted run"
                advice = "The restart has lost its place in the data, or shuffles it anew.", SAVE_POSITION
                yield Loss(self.first, {Part.DATA: []}, detail, advice, [rank])
                return

    def _step_with_these_batches(self, number: int) -> int | None:
        """Or with one of them, since a critic also gets what the generator has made with newer weights."""
        ours = self._batches(self.ours, number)
        theirs = {n: self._batches(self.reference, n) for n in self.reference.steps}
        known = {each for batches in theirs.values() for each in batches[0]}

        def is_in_part(batches: list[Batch]) -> bool:
            pairs = [pair for pair in zip(ours[0], batches, strict=False) if pair[0] and pair[0] in known]
            is_telling = any(_is_of_samples(now) and now not in theirs[number][0] for now, _ in pairs)
            return is_telling and len(ours[0]) == len(batches) and all(now == was for now, was in pairs)

        in_part = (n for n, batches in theirs.items() if is_in_part(batches[0]))
        return next(chain((n for n, batches in theirs.items() if batches == ours), in_part), None)

    def _of_data(self, number: int) -> Loss:
        """Tell a lost place in the data from a batch that was drawn with other random numbers."""
        rank = next(iter(self.ranks(number, Part.DATA)), 0)
        ours, theirs = (self._batches(run, number)[rank] for run in (self.ours, self.reference))
        drawn, fix = self.drawn_otherwise(number), SAVE_POSITION
        lacks_only_the_first = len(ours) < len(theirs) and theirs[len(theirs) - len(ours) :] == ours
        other = None if lacks_only_the_first else self._step_with_these_batches(number)
        if other is not None and drawn and self._is_by_chance(number, other):
            detail = f"the batches from step {number} on come in another order"
            cause = "The restart shuffles its data in another way."
        elif other is not None:
            detail = f"step {number} gets the batch that step {other} had"
            cause = f"The restart has lost its place in the data: {detail}."
            # The batch follows from a generator that was drawn from for this step, and is where it was then.
            steps = self.reference.steps
            moved = differing(steps.get(number - 1, steps[number]), steps[number], Part.RANDOM)
            still = differing(self.ours.steps[number], steps[other], Part.RANDOM)
            drawn = {name: pair for name, pair in drawn.items() if name in moved and name not in still}
            if drawn:
                cause = f"The restart draws the numbers of step {other} again, and {AS_THEN}"
        elif len(ours) != len(theirs):
            detail = f"the step has {len(ours)} batches, and had {len(theirs)}"
            (cause, fix), drawn = ACCUMULATED if len(ours) < len(theirs) else MORE_PASSES, {}
        elif late := _late_start(ours, theirs):
            detail = f"the step begins with batch {late + 1} of its {len(theirs)}"
            (cause, fix), drawn = ACCUMULATED, {}
        elif (count := len(ours[0].shapes)) != len(theirs[0].shapes) and self._has_fixed_inputs(number, rank):
            detail = f"the count of the model's input tensors is {count}, and was {len(theirs[0].shapes)}"
            cause, fix = OTHER_INPUTS
        elif _is_reshaped(ours[0], theirs[0], bool(drawn)) and not self._comes_later(ours[0], number, rank):
            detail = f"the batch has the shape {_shape(ours[0])}, and had {_shape(theirs[0])}"
            cause, drawn = "The batch changed shape, so the restart cuts or pads its data in another way.", {}
            fix = f"Save what sets the batch's size or length, and restore it. {SAVE_POSITION}"
        else:
            detail = f"step {number} gets a batch that the uninterrupted run never had"
            cause = (
                "The restart has lost its place in the data, or shuffles, cuts or augments it in another way."
            )
        if drawn:
            parts: dict[str, list[str]] = {Part.DATA: [], Part.RANDOM: list(drawn)}
            advice = f"{RANDOM[0]} {cause}", f"{RANDOM[1]} {ALSO_THE_POSITION}"
            return Loss(number, parts, detail, advice, self.ranks(number, Part.DATA))
        return Loss(number, {Part.DATA: []}, detail, (cause, fix), self.ranks(number, Part.DATA))

    def _fed_since(self, number: int, rank: int) -> Iterator[list[Batch]]:
        return (self._batches(self.reference, n)[rank] for n in self.reference.steps if n >= number)

    def _has_fixed_inputs(self, number: int, rank: int) -> bool:
        """A batch may as well be a list with a tensor for each sample or each object."""
        return len({len(batches[0].shapes) for batches in self._fed_since(number, rank) if batches}) == 1

    def _comes_later(self, batch: Batch, number: int, rank: int) -> bool:
        """Whether the reference goes on with batches of this shape, as it does after an epoch's short one."""
        later = self._fed_since(number + 1, rank)
        return any(each.shapes == batch.shapes for batches in later for each in batches)

    def _is_by_chance(self, number: int, other: int) -> bool:
        """Where each sample is a whole batch, any new shuffle begins with one that some other step had."""
        ahead = [n for n in (1, 2) if number + n in self.ours.steps and other + n in self.reference.steps]
        follows = (
            self._batches(self.ours, number + n) == self._batches(self.reference, other + n) for n in ahead
        )
        return bool(ahead) and not any(follows)

    def _lost_buffers(self) -> Iterator[Loss]:
        """DDP replaces the other ranks' buffers in its forward pass, so those count only if they last."""
        lost: Differing = {}
        ranks: list[int] = []
        for rank, (ours, theirs) in enumerate(
            zip(self.ours.steps[self.first], self.reference.steps[self.first], strict=True)
        ):
            before, after = differing([ours], [theirs], BUFFERS), differing([ours], [theirs], RESULT)
            lasting = {
                name: pair
                for name, pair in before.items()
                if any(key.endswith(name) for key in after) and not self._is_drawn_anew(name, rank)
            }
            if not rank and after and not lasting:
                return  # Something else has changed the step, and with it every rank's buffers.
            lost, ranks = lasting | lost, [*ranks, rank] if lasting else ranks
        if lost and not self.differing(self.first, Part.WEIGHTS):
            advice = BUFFERS_BY_RANK if ranks[0] else LOST_BUFFERS
            yield Loss(self.first, {Part.WEIGHTS: list(lost)}, how_far(lost), advice, ranks, "", True, lost)

    def _left_frozen(self) -> Iterator[Loss]:
        """Beside another loss, which would hide its effect. A GAN freezes its halves in turn."""
        later = [steps[0] for number, steps in self.reference.steps.items() if number >= self.first]
        ours = in_the_terms_of(theirs := later[0], self.ours.steps[self.first][0])
        frozen = frozenset.intersection(*(step.trainable for step in later)) - ours.trainable
        if not (frozen and later[1:]):
            return
        moved = unlike(theirs.parts[RESULT], theirs.parts[Part.WEIGHTS]).keys()
        names = sorted(frozen & moved & ours.parts[Part.WEIGHTS].keys())
        if names and (advice := of_freezing([ours], [theirs])):
            yield Loss(
                self.first,
                {Part.WEIGHTS: names},
                f"{listed(names)}: no longer trained",
                advice,
                [0],
                "",
                True,
            )

    def _lost_rates_of_layers(self) -> Iterator[Loss]:
        values = self.differing(self.first, LAYERS).items()
        if lost := {n: pair for n, pair in values if pair[0] is not None and self._is_scheduled(n)}:
            yield self._loss(self.first, Part.VARIABLE, lost, LAYERS_RATE, LAYERS)

    def _is_scheduled(self, rate: str) -> bool:
        """One that goes up and down may be drawn for each step, or follow the batch."""
        layers = (steps[0].parts.get(LAYERS, {}) for steps in self.reference.steps.values())
        values = [each[rate] for each in layers if rate in each]
        return len({*values}) > 1 and values in (sorted(values), sorted(values, reverse=True))

    def _is_drawn_anew(self, buffer: str, rank: int) -> bool:
        """The loop may fill one with noise before each step, which then follows a lost random state."""
        steps = self.reference.steps
        if self.first - 1 not in steps or not self.drawn_otherwise(self.first):
            return False
        if "running_" in buffer and 1 in steps:  # An evaluation may move a norm's, but not back to its start.
            began, now = (each[rank].parts[BUFFERS] for each in (steps[1], self.ours.steps[self.first]))
            if began.get(buffer) == now.get(buffer):
                return False
        left, found = steps[self.first - 1][rank].parts[RESULT], steps[self.first][rank].parts[BUFFERS]
        return all(value != found.get(buffer) for key, value in left.items() if key.endswith(buffer))

    def _lost_random_state(self, others: Sequence[Loss]) -> Iterator[Loss]:
        """Beside other losses, a generator counts if the first step draws from it and has another loss."""
        if not others or any(Part.RANDOM in loss.parts or loss.advice == ACCUMULATED for loss in others):
            return
        drawn = {name for step in self.reference.steps[self.first] for name in step.drawn}
        values = {name: pair for name, pair in self.drawn_otherwise(self.first).items() if name in drawn}
        if values and self.differing(self.first, LOSS) and self.divergence is not None:
            yield self._of_random_state(self.first, values)

    def _of_random_state(self, number: int, values: Differing) -> Loss:
        return Loss(number, {Part.RANDOM: list(values)}, "", RANDOM, self.ranks(number, Part.RANDOM))

    def _unexplained(self, number: int) -> Iterator[Loss]:
        """Training went otherwise at this step, though no part that is compared by itself was lost."""
        span = [n for n in self.numbers if n <= number]
        part = next(
            each for each in (Part.WEIGHTS, RESULT, Part.OPTIMIZER, MASTERS) if self.differing(number, each)
        )
        symptom = replace(
            self._loss(number, Part.WEIGHTS, self.differing(number, part), UNSEEN, part), at_load=False
        )
        drawn = next(((n, values) for n in span if (values := self.drawn_otherwise(n))), None)
        steps = [[step for n in span for step in run.steps[n]] for run in (self.ours, self.reference)]
        if advice := of_mode(*steps) or of_freezing(*steps):
            yield replace(symptom, advice=advice)
        elif drawn and self._is_drawn_often(drawn[1], span):
            yield self._of_random_state(*drawn)
        elif objects := list(self._lost_objects(every=True)):
            yield from (replace(loss, at_load=False) for loss in objects)
        elif buffers := self.differing(self.first, BUFFERS):
            yield replace(self._loss(self.first, Part.WEIGHTS, buffers, LOST_BUFFERS, BUFFERS), at_load=False)
        else:
            yield replace(self._of_random_state(*drawn), is_a_guess=True) if drawn else symptom

    def _is_drawn_often(self, generators: Collection[str], span: list[int]) -> bool:
        """In one of these steps, or before most. A loader draws a seed in each epoch that it may not use."""
        steps = self.reference.steps
        is_in_a_step = any(not step.drawn.isdisjoint(generators) for n in span for step in steps[n])
        moves = [differing(*pair, Part.RANDOM).keys() & generators for pair in pairwise(steps.values())]
        return is_in_a_step or 2 * sum(map(bool, moves)) >= len(moves)

    def restored(self) -> dict[str, str]:
        """What became of each part, if no more is known than this restart shows."""
        steps = [step for each in self.reference.steps.values() for step in each]
        held = [each for moment in self.reference.held.values() for each in moment]
        kept = {state.part for each in held for state in each.objects.values()}
        used = {Part.WEIGHTS, Part.OPTIMIZER, Part.RATE, *(kept & {Part.SCALE})}
        averages = dict(self._averages(held))
        if moved := self._moved(averages):
            used.add(Part.AVERAGE)
        if any(self.reference.varies(Part.RANDOM, name) for name in steps[0].parts.get(Part.RANDOM, ())):
            # A seed gives the right state for as long as nothing has been drawn, which proves nothing.
            shown = self.numbers if self.losses else [self.first]
            used.update([] if any(map(self.drawn_otherwise, shown)) else [Part.RANDOM])
        if any(map(self.reference.keeps_up, {key for each in held for key in each.variables})):
            used.add(Part.VARIABLE)
        statuses = {str(part): "restored" if part in used else "unused" for part in Part}
        has_data = any(step.parts.get(Part.DATA, {}).get("batches") for step in steps)
        statuses[Part.DATA] = "restored" if has_data else "not compared, as no module was called with a batch"
        if why := self._doubt_of_averages(averages, moved):
            statuses[Part.AVERAGE] = f"not compared, as {why}"
        if fed := [state.label for state in self._fed_otherwise.values()]:
            statuses[Part.AVERAGE] = f"not compared, as the step has another batch, and changes {listed(fed)}"
        if over := [
            theirs.label
            for _, key, ours, theirs in self._objects_at((self.first if self.numbers else -1, False))
            if theirs.part is Part.RATE and unlike(ours.values, theirs.values) and self._is_over(key)
        ]:
            statuses[Part.RATE] = f"not compared, as {over[0]} differs but had stopped moving before the save"
        scalers = {key: s for each in held for key, s in each.objects.items() if s.part is Part.SCALE}
        if scalers and not self._moved(scalers):
            statuses[Part.SCALE] = "not compared, as the scaler never moved in this run"
        if best := self.variables.idle_best:
            statuses[Part.VARIABLE] = f"not compared, as {best} never moved in this run"
        if idle := self._idle_schedules(held):
            statuses[Part.RATE] = f"not compared, as {listed(idle)} never moved in this run"
        for part in self._parted_later():
            statuses[part] = "not compared, as it differs only once training has gone otherwise"
        return statuses | {str(part): "lost" for loss in self.losses for part in (*loss.parts, *loss.along)}

    def _parted_later(self) -> Iterator[Part]:
        """A rate may follow the loss, and a batch the weights."""
        if self.losses and any(self.differing(number, Part.RATE) for number in self.numbers):
            yield Part.RATE
        ours, theirs = (
            [[each[:1] for each in self._batches(run, number)] for number in self.numbers]
            for run in (self.ours, self.reference)
        )
        if self.losses and ours != theirs and not any(Part.SCALE in loss.parts for loss in self.losses):
            yield Part.DATA

    def _doubt_of_averages(self, states: Mapping[str, Stateful], moved: set[str]) -> str:
        """One may begin only later, or be overwritten for as long as a warm-up lasts."""
        if idle := [
            state.label for key, state in states.items() if key not in moved and "n_averaged" in state.values
        ]:
            return f"{listed(idle)} never moved in this run"
        ours = self.ours.held.get((self.first, False), [Held(0)])[0].objects
        if moved and moved.isdisjoint(ours):
            return f"the restart has yet to make {listed(sorted(states[key].label for key in moved))}"
        if moved and moved <= self.refilled:
            return (
                f"{listed(sorted(states[key].label for key in moved))} is right only once it is overwritten"
            )
        return ""

    def _idle_schedules(self, held: Sequence[Held]) -> list[str]:
        """Such as one that follows a validation which the run has not reached."""
        states = {
            key: state for each in held for key, state in each.objects.items() if state.part is Part.RATE
        }
        labels = [state.label for state in states.values() if "last_epoch" in state.values]
        return [] if self._moved(states) else labels

    def _moved(self, states: Mapping[str, Stateful]) -> set[str]:
        return {key for key in states if any(self._is_kept_up(0, key, name) for name in states[key].values)}

    @staticmethod
    def _averages(held: Sequence[Held]) -> Iterable[tuple[str, Stateful]]:
        return {key: s for each in held for key, s in each.objects.items() if s.part is Part.AVERAGE}.items()


def _is_of_samples(batch: Batch) -> bool:
    """A few labels or times may be equal by chance."""
    return any(len(shape) > 1 for shape in batch.shapes)


def _late_start(ours: list[Batch], theirs: list[Batch]) -> int:
    """How many of a step's batches the restart has left out before it goes on with the rest, if it does."""
    starts = range(1, len(theirs)) if theirs[0] not in ours else ()
    return next((start for start in starts if ours[: len(theirs) - start] == theirs[start:]), 0)


def _is_reshaped(ours: Batch, theirs: Batch, may_be_drawn: bool) -> bool:
    """Other samples bring other lengths with them, and in a batch of graphs other numbers of rows too."""
    now, was = ([shape[:1] for shape in batch.shapes if shape] for batch in (ours, theirs))
    if len({*was} - {(1,)}) > 1:
        return False
    return now != was or (ours.shapes != theirs.shapes and not may_be_drawn)


def _shape(batch: Batch) -> str:
    return ", ".join(str(list(shape)) for shape in dict.fromkeys(batch.shapes))
