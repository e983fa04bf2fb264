"""vLLM's C++ operators for a CPU, in plain torch, under their own names."""

import torch


def spans(slots, starts):
    return enumerate(zip(slots.tolist(), starts.tolist(), starts[1:].tolist(), strict=False))


def prepare_prefill_inputs_cpu(ids, _next, slots, starts, tokens, prompt_len, done):
    for _, (slot, a, b) in spans(slots, starts):
        if done[slot] < prompt_len[slot]:
            ids[a:b] = tokens[slot, done[slot] : done[slot] + b - a]


def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for i, (slot, a, b) in spans(slots, starts):
        lengths[i] = done[slot] + b - a
        positions[a:b] = done[slot] + torch.arange(b - a)


def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_len, *_):
    for i, (slot, _a, b) in spans(slots, starts):
        if lengths[i] > prompt_len[slot]:
            ids[b - 1] = last[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(slots, done, last, _counts, sampled, taken, rejected, starts, tokens, total):
    if starts is None:  # an earlier pipeline stage, which has already counted its tokens
        starts = torch.zeros(len(slots) + 1, dtype=torch.long)
    for i, (slot, a, b) in spans(slots, starts):
        if slot < 0:
            continue
        if taken[i]:
            last[slot] = tokens[slot, total[slot]] = sampled[i, 0]
            total[slot] += 1
        done[slot] += b - a - rejected[i]


def gather_block_table_cpu(table, out, slots, counts, _rows):
    for i, slot in enumerate(slots.tolist()):
        out[i, : counts[slot]] = table[slot, : counts[slot]]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, _enabled, pad):
    out.fill_(pad)
    for _, (slot, a, b) in spans(slots, starts):
        out[a:b] = table[slot, positions[a:b] // block] * block + positions[a:b] % block


def gumbel_sample_cpu(logits, slots, temperature, *_):
    assert not temperature[slots].any(), "the test platform is greedy"
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, keys, values, places, *_, k_scale=1, v_scale=1, **__):
    real, block = (places >= 0).nonzero()[:, 0], keys.shape[2]
    for new, cache, scale in ((key, keys, k_scale), (value, values, v_scale)):
        if cache.dtype.itemsize == 1:
            new = (new / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[places[real] // block, :, places[real] % block] = new[real]


def cached(cache, blocks, at, scale):
    """One request's keys or values, as [heads, tokens, size]."""
    found = cache[blocks[at // cache.shape[2]], :, at % cache.shape[2]].transpose(0, 1)
    return found.view(torch.float8_e4m3fn).float() * scale if found.itemsize == 1 else found.float()


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest
):
    assert rest["causal"] and not rest["softcap"] and rest["alibi_slopes"] is None
    window, sinks = rest["sliding_window"], rest["s_aux"]
    for i, (length, a, b) in spans(seq_lens, query_start_loc):
        at, q = torch.arange(length), query[a:b].transpose(0, 1).float()
        k, v = (
            cached(cache, block_table[i], at, each).repeat_interleave(len(q) // cache.shape[1], 0)
            for cache, each in ((key_cache, rest["k_scale"]), (value_cache, rest["v_scale"]))
        )
        age = at[length - (b - a) :, None] - at
        is_hidden = (age < 0) | (age >= (window if window > 0 else length))
        scores = (q @ k.mT * scale).masked_fill(is_hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, b - a, 1)], -1)
        output[a:b] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def mla_decode_kvcache_cpu(out, query, cache, scale, block_tables, seq_lens):
    for i, length in enumerate(seq_lens.tolist()):
        latent = cache[block_tables[i].long()].flatten(0, 1)[:length]
        out[i] = (query[i] @ latent.T * scale).softmax(-1) @ latent[:, : out.shape[-1]]


def topk_softmax(weights, ids, _order, logits, renormalize=False, *_, **__):
    best, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)
