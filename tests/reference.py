"""The model's formulas, one token at a time in fp64 NumPy: the oracle for shapes that have no golden values.

The cache quantisers are fp32 by definition, and so is the table of sines and cosines. One bit of that table can flip a
quantiser, so `Reference` takes it from the package, and `frequencies` and `turns` are here to test it by. Nothing else
is shared but the config and the stored bytes.
"""

import math
from collections import defaultdict
from functools import cache
from itertools import count, islice

import numpy as np
import torch

from rorqual.kernels import rotary

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(code & 7) / 512 if code < 8 else (8 + (code & 7)) * 2.0 ** ((code >> 3) - 10) for code in range(127)])
F32 = np.float32


def nearest(x, grid):
    """Round to a grid of magnitudes, saturating, with ties going to the even code."""
    middles = (grid[1:] + grid[:-1]) / 2
    low, high = (np.searchsorted(middles, abs(x), side) for side in ("left", "right"))
    return np.copysign(grid[np.where(low % 2 == 0, low, high)], x)


def up2(y):
    mantissa, exponent = np.frexp(y)
    return np.ldexp(1.0, exponent - (mantissa == 0.5))


def _quantise(x, group, grid, scale_of):
    groups = x.astype(F32).reshape(-1, group)
    scale = scale_of(abs(groups).max(1, keepdims=True)).astype(F32)
    return (scale * nearest(groups / scale, grid)).reshape(x.shape)


def q8(x):
    return _quantise(x, 32, E4M3, lambda a: up2(np.maximum(a, F32(1e-4)) * F32(1 / 448)))


def q4i(x):
    return _quantise(x, 32, E2M1, lambda a: up2(np.maximum(a, F32(6 * 2.0**-126)) * F32(1 / 6)))


def q4m(x):
    return _quantise(x, 16, E2M1, lambda a: nearest(np.maximum(a, F32(6 / 512)) / F32(6), E4M3))


def frequencies(config, compressed):
    rho, yarn = config.qk_rope_head_dim, config.rope_scaling
    theta = config.compress_rope_theta if compressed else config.rope_theta
    i = np.arange(rho // 2)
    omega = theta ** (-2 * i / rho)
    if compressed:
        fast, slow = (
            rho * math.log(yarn.original_max_position_embeddings / (2 * math.pi * beta)) / (2 * math.log(theta))
            for beta in (yarn.beta_fast, yarn.beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), rho - 1)
        tau = np.clip((i - low) / max(high - low, 0.001), 0, 1)
        omega = omega * (1 - tau + tau / yarn.factor)
    return omega.astype(F32)


def turns(position, omega):
    return np.exp(1j * (F32(position) * omega).astype(float))


def rotate(x, turn):
    pairs = np.ascontiguousarray(x[..., -2 * len(turn) :], float).view(complex) * turn
    return np.concatenate([x[..., : -2 * len(turn)], pairs.view(float)], -1)


def _package_turns(position, omega):
    return rotary.turns_at(torch.tensor([position]), omega)[0].double().numpy().view(complex)[:, 0]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def best(scores, among, k):
    """The k of `among` with the highest scores, in increasing order. Ties go to the lower number."""
    return sorted(sorted(among, key=lambda j: (-scores[j], j))[:k])


class Reference:
    """One sequence at a time. `forward` starts a new one, and `draft` reads what it left.

    `selections[layer][position]` lists the main entries that were attended to.
    """

    def __init__(self, source):
        source.open()
        self.source, self.config = source, source.config
        self.classes = source.token_classes().tolist()
        self.weight = cache(self._weight)
        self.omega = [rotary.frequencies(self.config, compressed, torch.device("cpu")) for compressed in (False, True)]
        primes = (p for p in count(max(self.config.engram_vocab_size, 2)) if all(p % f for f in range(2, p)))
        self.primes = {n: list(islice(primes, self.config.engram_columns)) for n in self.config.engram_layer_ids}

    def forward(self, ids, image_rows=None, decoder_from=0):
        """Logits of positions `decoder_from` onwards. `image_rows` maps each image position to its embedding."""
        self.ids, self.image_rows, self.decoder_from = ids, image_rows or {}, decoder_from
        self.windows, self.selections = defaultdict(dict), defaultdict(dict)
        self.inputs, self.entries, self.keys = defaultdict(list), defaultdict(list), defaultdict(list)
        return np.array([logits for t in range(len(ids)) if (logits := self._token(t)) is not None])

    def draft(self, t, anchor):
        """Greedy proposals, their logits and their confidences, after position t."""
        config = self.config
        tokens = [anchor] + [config.dspark_noise_token_id] * (config.dspark_block_size - 1)
        slots = [self._start(self.weight("embed.weight")[token]) for token in tokens]
        omega = self.omega[0]
        for stage in range(config.num_nextn_predict_layers):
            name = f"mtp.{stage}"
            inputs = [self._read(name, "attn", *slot) for slot in slots]
            seen = self._window(name, t) + [self._entry(name, x, t + 1 + i, omega) for i, x in enumerate(inputs)]
            for i, x in enumerate(inputs):
                state = self._write(name, "attn", slots[i][0], self._attend(name, x, t + 1 + i, omega, seen))
                y = self._moe(name, self._read(name, "ffn", *state), "bias", config.dspark_num_experts_per_tok)
                slots[i] = self._write(name, "ffn", state[0], y)
        chosen, logits, confidence = [anchor], [], []
        for streams, read in slots:
            h, e = read @ streams, self.weight(f"{name}.markov_head.embed.weight")[chosen[-1]]
            base = self._linear("head", self._norm(f"{name}.norm", h))
            logits.append(base + self._linear(f"{name}.markov_head.head", e))
            confidence.append(self._linear(f"{name}.confidence_head.proj", np.concatenate([h, e]))[0])
            chosen.append(int(logits[-1].argmax()))
        return chosen[1:], np.array(logits), np.array(confidence)

    def image_span(self, patches, grid):
        """The embeddings of an image's span, from its patches [rows * columns, 3 p p]."""
        vision, (rows, columns) = self.config.vision, grid
        heads, r = vision.num_attention_heads, vision.downsample_ratio
        width = vision.hidden_size // heads
        omega = vision.rope_theta ** (-4 * np.arange(width // 4) / width)
        turn = np.exp(1j * np.array([np.concatenate([y * omega, x * omega]) for y, x in np.ndindex(rows, columns)]))
        x = self._affine("vision.patch_embed.proj", patches)
        for block in (f"vision.blocks.{i}" for i in range(vision.num_hidden_layers)):
            qkv = self._affine(f"{block}.attn.wqkv", self._norm(f"{block}.norm1", x, 1e-6))
            q, k, v = qkv.reshape(len(x), 3, heads, width).transpose(1, 2, 0, 3)
            q, k = ((a[..., : width // 2] + 1j * a[..., width // 2 :]) * turn for a in (q, k))
            mixed = softmax((q @ k.conj().swapaxes(1, 2)).real / math.sqrt(width), -1) @ v
            x = x + self._affine(f"{block}.attn.wo", mixed.swapaxes(0, 1).reshape(x.shape))
            g, u = np.split(self._linear(f"{block}.mlp.w1", self._norm(f"{block}.norm2", x, 1e-6)), 2, -1)
            x = x + self._linear(f"{block}.mlp.w2", g * sigmoid(g) * u)
        x = self._norm("vision.norm", x, 1e-6).reshape(rows, columns, -1)
        x = np.pad(x, ((0, -rows % r), (0, -columns % r), (0, 0)))
        span = [self.weight("image_start")]
        for top in range(0, rows, r):
            for left in range(0, columns, r):
                h = self._affine("aligner.w1", x[top : top + r, left : left + r].transpose(2, 0, 1).ravel())
                span.append(self._affine("aligner.w2", h * (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2))
            span.append(self.weight("image_newline"))
        return [*span, self.weight("image_end")]

    def _token(self, t):
        config, image = self.config, t in self.image_rows
        streams, read = self._start(self.image_rows[t] if image else self.weight("embed.weight")[self.ids[t]])
        means, pool = [], None
        for layer in range(config.num_hidden_layers):
            name, m = f"layers.{layer}", config.compress_ratios[layer]
            if layer in config.engram_layer_ids and not image:
                streams = self._engram(layer, t, streams)
            if layer in config.dspark_target_layer_ids:
                means.append(streams.mean(0))
            x = self._read(name, "attn", streams, read)
            if layer in config.kv_source_layer_ids:
                full = name
                self._compress(name, x, t, m)
                if layer == config.kv_source_layer_ids[-1] and t < self.decoder_from:
                    return None
            if layer in config.index_source_layer_ids:
                scores = self._scores(name, x, t, self.keys[full])
                selection = best(scores, range(len(scores)) if pool is None else pool, config.index_topk)
                if layer == config.candidate_source_layer_id:
                    pool = self._pool(scores)
            self.selections[layer][t] = selection if m else []
            self.windows[name][t] = self._entry(name, x, t, self.omega[m > 0])
            seen = self._window(name, t) + [self.entries[full][j] for j in self.selections[layer][t]]
            streams, read = self._write(name, "attn", streams, self._attend(name, x, t, self.omega[m > 0], seen))
            x = self._read(name, "ffn", streams, read)
            y = self._moe(name, x, "bias_vl" if image else "bias", config.num_experts_per_tok)
            streams, read = self._write(name, "ffn", streams, y)
        for name in (f"mtp.{stage}" for stage in range(config.num_nextn_predict_layers)):
            context = self._norm("mtp.0.main_norm", self._linear("mtp.0.main_proj", np.concatenate(means)))
            self.windows[name][t] = self._entry(name, context, t, self.omega[0])
        return self._linear("head", self._norm("norm", read @ streams))

    def _start(self, embedding):
        return np.tile(embedding, (self.config.hc_mult, 1)), np.eye(self.config.hc_mult)[0]

    def _read(self, name, kind, streams, read):
        return self._norm(f"{name}.{kind}_norm", read @ streams)

    def _write(self, name, kind, streams, y):
        """The streams after a sublayer that gave y, and the next read vector."""
        n, eps = self.config.hc_mult, self.config.hc_eps
        fn, scale, base = (self.weight(f"{name}.hc_{kind}_{part}") for part in ("fn", "scale", "base"))
        logits = np.repeat(scale, [n, n, n * n]) * (fn @ self._unit(streams.ravel())) + base
        mix = softmax(logits[2 * n :].reshape(n, n), 1) + eps
        for axis in [0] + [1, 0] * (self.config.hc_sinkhorn_iters - 1):
            mix = mix / (mix.sum(axis, keepdims=True) + eps)
        return np.outer(2 * sigmoid(logits[n : 2 * n]), y) + mix.T @ streams, sigmoid(logits[:n]) + eps

    def _entry(self, name, x, t, omega):
        return q8(
            rotate(self._norm(f"{name}.attn.kv_norm", self._linear(f"{name}.attn.wkv", x)), _package_turns(t, omega))
        )

    def _window(self, name, t):
        return [entry for s, entry in self.windows[name].items() if t - self.config.sliding_window < s <= t]

    def _latent(self, name, x):
        return self._norm(f"{name}.attn.q_norm", self._linear(f"{name}.attn.wq_a", x))

    def _compress(self, name, x, t, m):
        self.inputs[name].append(x)
        if (t + 1) % m:
            return
        group, prefix = np.array(self.inputs[name][-m:]), f"{name}.attn"
        shares = softmax(self._linear(f"{prefix}.compressor.wgate", group), 0) if m > 1 else 1
        z = self._norm(f"{prefix}.compressor.norm", (shares * self._linear(f"{prefix}.compressor.wkv", group)).sum(0))
        key = self._norm(f"{prefix}.indexer.k_norm", self._linear(f"{prefix}.indexer.wk", z))
        turn = _package_turns(t + 1 - m, self.omega[1])
        self.entries[name].append(q4m(rotate(z, turn)))
        self.keys[name].append(q4i(rotate(key, turn)))

    def _scores(self, name, x, t, keys):
        queries = self._linear(f"{name}.attn.indexer.wq_b", self._latent(name, x))
        queries = q4i(rotate(queries.reshape(self.config.index_n_heads, -1), _package_turns(t, self.omega[1])))
        alpha = self._linear(f"{name}.attn.indexer.weights_proj", x) / math.sqrt(queries.size)
        return [alpha @ np.maximum(queries @ key, 0) for key in keys]

    def _pool(self, scores):
        size = self.config.candidate_block_size
        maxima = [max(scores[first : first + size]) for first in range(0, len(scores), size)]
        blocks = [*best(maxima, range(len(maxima) - 1), self.config.candidate_topk_blocks - 1), len(maxima) - 1]
        return [j for j in range(len(scores)) if j // size in blocks]

    def _attend(self, name, x, t, omega, seen):
        config, seen, turn = self.config, np.array(seen), _package_turns(t, omega)
        queries = rotate(self._linear(f"{name}.attn.wq_b", self._latent(name, x)).reshape(-1, config.head_dim), turn)
        e = np.exp(queries @ seen.T / math.sqrt(config.head_dim))
        heads = e @ seen / (np.exp(self.weight(f"{name}.attn.attn_sink")) + e.sum(1))[:, None]
        groups = rotate(heads, turn.conj()).reshape(config.o_groups, -1, 1)
        low = self.weight(f"{name}.attn.wo_a.weight").reshape(config.o_groups, config.o_lora_rank, -1) @ groups
        return self._linear(f"{name}.attn.wo_b", low.ravel())

    def _moe(self, name, x, bias, k):
        scores = np.sqrt(np.logaddexp(0, self._linear(f"{name}.ffn.gate", x)))
        chosen = best(scores + self.weight(f"{name}.ffn.gate.{bias}"), range(len(scores)), k)
        shares = self.config.routed_scaling_factor * scores / (scores[chosen].sum() + 1e-20 if k > 1 else 1)
        routed = sum(self._expert(f"{name}.ffn.experts.{e}", x, shares[e]) for e in chosen)
        return routed + self._expert(f"{name}.ffn.shared_experts", x, 1)

    def _expert(self, name, x, share):
        limit = self.config.swiglu_limit or np.inf
        g, u = np.minimum(self._linear(f"{name}.w1", x), limit), self._linear(f"{name}.w3", x).clip(-limit, limit)
        return self._linear(f"{name}.w2", share * g * sigmoid(g) * u)

    def _engram(self, layer, t, streams):
        config, name = self.config, f"layers.{layer}.engram"
        bound = max((2**63 - 1) // config.engram_compressed_vocab_size // 2, 1)
        draws = np.random.default_rng(10007 * layer).integers(0, bound, config.engram_max_ngram_size, np.int64)
        hashes, blocked = [0], False
        for i, draw in enumerate(draws.tolist()):
            blocked = blocked or t - i < 0 or t - i in self.image_rows
            token = config.engram_pad_token_id if blocked else self.ids[t - i]
            hashes.append(hashes[-1] ^ self.classes[token] * (2 * draw + 1))
        primes = self.primes[layer]
        rows = [hashes[2 + i // config.engram_n_heads] % prime + sum(primes[:i]) for i, prime in enumerate(primes)]
        out = self._linear(f"{name}.wkv", self.weight(f"{name}.embed.weight")[rows].ravel())
        keys, value = out[: streams.size].reshape(streams.shape), out[streams.size :]
        gains = self.weight(f"{name}.q_weight") * self.weight(f"{name}.k_weight")
        delta = (self._unit(streams) * gains * self._unit(keys)).sum(1) / math.sqrt(config.hidden_size)
        return streams + np.outer(sigmoid(np.copysign(np.sqrt(np.maximum(abs(delta), 1e-6)), delta)), value)

    def _unit(self, x, eps=None):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + (eps or self.config.rms_norm_eps))

    def _norm(self, name, x, eps=None):
        return self.weight(f"{name}.weight") * self._unit(x, eps)

    def _linear(self, name, x):
        return x @ self.weight(f"{name}.weight").T

    def _affine(self, name, x):
        return self._linear(name, x) + self.weight(f"{name}.bias")

    def _weight(self, name):
        stored = self.source.read(name)
        if stored.dtype != torch.uint8:
            return stored.double().numpy()
        codes = stored.numpy()
        if ".experts." in name:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
            values = np.where(codes & 8, -1, 1) * E2M1[codes & 7]
        else:
            values = np.where(codes & 128, -1, 1) * E4M3[codes & 127]
        scales = 2.0 ** (self.source.read(name.removesuffix("weight") + "scale").numpy().astype(int) - 127)
        i, j = np.indices(values.shape, sparse=True)
        return values * scales[i if len(scales) == len(values) else i // 32, j // 32]
