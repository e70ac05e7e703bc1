"""Small language models in the forms that exporters and the genai builder write."""

import numpy as np
from case_checks import model_of

WIDTH, WORDS = 64, 2048


def drawn(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 8


def exported():
    """One layer with grouped heads, a causal mask and a cache, spelled out."""
    return model_of(
        f"""g (int64[b,s] ids, float[b,2,p,16] past_k, float[b,2,p,16] past_v)
              => (float[b,s,{WORDS}] logits, float[b,2,?,16] k, float[b,2,?,16] v)
        <int64[4] four = {{0,0,4,16}}, int64[4] two = {{0,0,2,16}}, int64[3] whole = {{0,0,{WIDTH}}},
         int64[1] second = {{1}}, int64[1] third = {{2}}, int64[5] twice = {{1,1,2,1,1}},
         int64[2] front = {{0,4}}, int64 zero = {{0}}, int64 one = {{1}}, int64 along = {{2}},
         float scale = {{0.25}}, float hidden = {{-1e9}}> {{
            x = Gather(table, ids)
            q1 = MatMul(x, wq)  q2 = Reshape(q1, four)  q = Transpose<perm = [0,2,1,3]>(q2)
            k1 = MatMul(x, wk)  k2 = Reshape(k1, two)  k3 = Transpose<perm = [0,2,1,3]>(k2)
            v1 = MatMul(x, wv)  v2 = Reshape(v1, two)  v3 = Transpose<perm = [0,2,1,3]>(v2)
            k = Concat<axis = 2>(past_k, k3)  v = Concat<axis = 2>(past_v, v3)
            sizes = Shape<start = 2>(k)  merged = Concat<axis = 0>(front, sizes)
            k4 = Unsqueeze(k, third)  k5 = Expand(k4, twice)  k6 = Reshape(k5, merged)
            v4 = Unsqueeze(v, third)  v5 = Expand(v4, twice)  v6 = Reshape(v5, merged)
            k7 = Transpose<perm = [0,1,3,2]>(k6)  k8 = Mul(k7, scale)  scores = MatMul(q, k8)
            before = Shape(past_k)  p = Gather(before, along)  after = Shape(k)  total = Gather(after, along)
            rows = Range(p, total, one)  queries = Unsqueeze(rows, second)  keys = Range(zero, total, one)
            seen = LessOrEqual(keys, queries)  masked = Where(seen, scores, hidden)  weights = Softmax(masked)
            a1 = MatMul(weights, v6)  a2 = Transpose<perm = [0,2,1,3]>(a1)  a = Reshape(a2, whole)
            sum = Add(x, a)  wide = MatMul(sum, up)  bent = Relu(wide)  narrow = MatMul(bent, down)
            last = Add(sum, narrow)  logits = MatMul(last, head)
        }}""",
        table=drawn(WORDS, WIDTH),
        wq=drawn(WIDTH, WIDTH),
        wk=drawn(WIDTH, 32),
        wv=drawn(32, WIDTH).T.copy(),
        up=drawn(WIDTH, 256),
        down=drawn(256, WIDTH),
        head=drawn(WIDTH, WORDS),
    )


def packed(rows, columns):
    values = np.random.default_rng(rows + columns).integers(0, 256, (columns, rows // 32, 16), np.uint8)
    return values, np.abs(drawn(columns, rows // 32)) / 4


def built():
    """One layer of the runtime's own operators, on 4-bit weights, with a tied table."""
    product = f"com.microsoft.MatMulNBits<K = {WIDTH}, bits = 4, block_size = 32, accuracy_level = 4, N ="
    (qkv, qkv_scales), (head, head_scales) = packed(WIDTH, 128), packed(WIDTH, WORDS)
    return model_of(
        f"""g (int64[b,s] ids, int32[b] lengths, int32 total, float[b,2,p,16] past_k, float[b,2,p,16] past_v)
              => (float[b,s,{WORDS}] logits, float[b,2,t,16] k, float[b,2,t,16] v)
        <int64[2] flat = {{{WORDS}, {WIDTH // 2}}}> {{
            table = Reshape(head, flat)
            x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, head_scales)
            normed = SimplifiedLayerNormalization(x, gamma)
            all = {product} 128>(normed, qkv, qkv_scales)
            a, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
                (all, "", "", past_k, past_v, lengths, total)
            last, "", "", unused = com.microsoft.SkipSimplifiedLayerNormalization(x, a, gamma)
            logits = {product} {WORDS}>(last, head, head_scales)
        }}""",
        qkv=qkv,
        qkv_scales=qkv_scales,
        head=head,
        head_scales=head_scales,
        gamma=1 + drawn(WIDTH),
    )


def feeds(model, batch, length, past):
    values = {
        "ids": np.random.default_rng(0).integers(0, WORDS, (batch, length)),
        "lengths": np.full(batch, past + length - 1, np.int32),
        "total": np.array(past + length, np.int32),
        "past_k": drawn(batch, 2, past, 16),
        "past_v": -drawn(batch, 2, past, 16),
    }
    return {port.name: values[port.name] for port in model.graph.input}
