"""Scores given answers. The prompt is computed once, and so is each beginning that answers have in common."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.passes import Passes, Sources, Unread, Wanted
from sparkinfer.backends.packed.decoder.prefixes import Prefixes, sharing_order
from sparkinfer.backends.packed.decoder.scheduler import Budget, too_large
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.sequences import Array, Sequences


class _Trie:
    """A node is a beginning of some answer that has a token after it. The root is the empty one."""

    def __init__(self, answers: Sequence[tuple[int, ...]]) -> None:
        beginnings = sorted({answer[:length] for answer in answers for length in range(len(answer))})
        node_of = {beginning: node for node, beginning in enumerate(beginnings)}
        self.size = len(beginnings)
        self.depths = np.array(list(map(len, beginnings)))
        self.last_tokens = np.array([beginning[-1] if beginning else 0 for beginning in beginnings], np.int32)
        self.paths = np.full((self.size, self.depths.max() + 1), self.size)
        """For each node, those from the root to it, which all come before it. The rest of its row is `size`."""
        for path, beginning in zip(self.paths, beginnings, strict=True):
            path[: len(beginning) + 1] = [node_of[beginning[:length]] for length in range(len(beginning) + 1)]
        edges = [(node_of[answer[:place]], token) for answer in answers for place, token in enumerate(answer)]
        self.edge_nodes, edge_tokens = np.array(edges).T
        self.tokens, self.edge_columns = np.unique(edge_tokens, return_inverse=True)
        self.first_edges = Sequences.of(answers).starts


class ChoiceScorer:
    """Scores for one batch of inputs. The cache lives as long as it does."""

    def __init__(self, network: DecoderNetwork, inputs: Sequences, settings: Settings, budget: Budget) -> None:
        self._network, self._start_token, self._most_nodes = network, settings.decoder_start_token_id, budget.beams
        self._inputs, self._trie = np.split(inputs.ids, inputs.starts[1:]), _Trie(settings.choices)
        self._most_rows = min(max(budget.beams // self._trie.size, 1), len(inputs))
        longest = int(inputs.lengths.max())
        for_one = longest + self._trie.size
        usual, most = (size // network.slot_bytes for size in budget.memory)
        if for_one > most:
            raise too_large(longest, most * network.slot_bytes)
        self._cache = network.new_cache(min(self._most_rows * for_one, max(usual, for_one)))
        most_logits = min(budget.beams, self._most_rows * self._trie.size)
        self._passes = Passes(network, self._cache, budget.tokens_a_pass, most_logits)
        self._prefixes = Prefixes(self._cache)
        self.prefix_tokens_saved = 0

    def run(self) -> Array:
        """For each input, each answer's log-probability."""
        scores = np.empty((len(self._inputs), len(self._trie.first_edges)), np.float32)
        waiting = deque(sharing_order(self._inputs))
        while waiting:
            read = self._read(waiting)
            scores[list(read)] = self._score(read)
            for unread in read.values():
                self._cache.release(unread.slots)
        return scores

    def _read(self, waiting: deque[int]) -> dict[int, Unread]:
        """Computes as many inputs as leave room for their tries."""
        read: dict[int, Unread] = {}
        while waiting and len(read) < self._most_rows:
            ids = self._inputs[waiting[0]]
            needed = len(ids) - self._prefixes.shared_tokens(ids) + (len(read) + 1) * self._trie.size
            if read and needed > self._cache.free:
                break
            has_encoder = self._network.has_encoder
            unread = Unread(ids, self._cache.take(len(ids)), 0) if has_encoder else self._prefixes.place(ids)
            read[waiting.popleft()] = unread
            self.prefix_tokens_saved += unread.start
        self._passes.read_inputs(list(read.values()))
        return read

    def _score(self, read: dict[int, Unread]) -> Array:
        trie, count = self._trie, len(read)
        lengths = np.array([len(unread.slots) for unread in read.values()])
        input_slots = np.zeros((count, lengths.max() + trie.paths.shape[1]), np.int32)
        for row, unread in zip(input_slots, read.values(), strict=True):
            row[: len(unread.slots)] = unread.slots
        taken = self._cache.take(count * trie.size)
        node_slots = np.pad(taken.reshape(count, -1), [(0, 0), (0, 1)])
        ids = np.tile(trie.last_tokens, (count, 1))
        ids[:, 0] = np.array([self._start_token if self._network.has_encoder else self._inputs[n][-1] for n in read])

        parts = []
        for first in range(0, ids.size, self._most_nodes):
            rows, nodes = np.divmod(np.arange(first, min(first + self._most_nodes, ids.size)), trie.size)
            seen, visible, sources = node_slots[rows[:, None], trie.paths[nodes]], trie.depths[nodes] + 1, None
            if self._network.has_encoder:
                sources = Sources.of(rows, input_slots, lengths)
            else:
                own, seen, visible = seen, input_slots[rows], lengths[rows] + visible
                np.put_along_axis(seen, lengths[rows, None] + np.arange(own.shape[1]), own, axis=1)
            parts.append(self._log_probabilities(ids[rows, nodes], visible, seen, sources))
        self._cache.release(taken)
        edges = np.concatenate(parts).reshape(count, trie.size, -1)[:, trie.edge_nodes, trie.edge_columns]
        totals: Array = np.add.reduceat(edges, trie.first_edges, axis=1)
        return totals

    def _log_probabilities(self, ids: Array, lengths: Array, seen: Array, sources: Sources | None) -> Array:
        """After each node, those of all the answers' tokens."""
        network = self._network
        logits = self._passes.step(ids, lengths, seen, sources, Wanted(exact=network.vocabulary.size))
        chosen = logits[:, network.upload(self._trie.tokens)] - network.operations.log_sum_exp(logits)
        on_host: Array = chosen.cpu().numpy()
        return on_host
