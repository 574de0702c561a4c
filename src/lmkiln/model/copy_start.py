"""Starting weights with which an LFM2 model can already copy from its context.

A transformer takes many steps to grow an induction head (Catherine Olsson and others, 2022), which
finds an earlier occurrence of the last tokens and predicts what followed it. Here one is written
into the first convolution and the attention after it. The architecture stays as it is.

This helps short runs only. In a long one, the heads that a model grows by itself end up better.
"""

import torch
import torch.nn.functional as F


@torch.no_grad()
def start_copying(*weights: torch.Tensor) -> None:
    """Write an induction head into the random tables, a convolution and the attention after it.

    The stream holds the token, constants that keep the convolution's gates open, and a short key of
    each of the two tokens before. The factors were tuned on short runs.
    """
    embedding, head, conv_in, taps, conv_out, qkv, query_gain, out = weights
    width, size = embedding.size(1), len(query_gain)
    key = min(width // 8, size // 4)
    own, earlier = width - width // 8 - 2 * key, width - 2 * key  # where the first two parts end
    embedding[:, own:earlier], embedding[:, earlier:] = 3 * embedding.std(), 0
    embedding *= 0.1 / embedding[:, :own].std()
    stream = F.rms_norm(embedding, (width,))
    head[:, :own] = 2 / width * stream[:, :own]  # a token in the stream raises its own logit

    before, after, value = conv_in.view(3, width, width)
    for gate in (before, after):
        gate[: 2 * key] = 0
        gate[:, own:earlier] += 1 / stream[:, own:earlier].mean(0).sum()
        gate[: 2 * key] *= 1.6
    value[: 2 * key] = torch.eye(key, width).repeat(2, 1)
    taps[:, : 2 * key] = torch.eye(3)[:, [1, 0]].repeat_interleave(key, 1)  # one back, and two
    conv_out[earlier:, : 2 * key] = 0.5 * torch.eye(2 * key)

    # The first head matches the last two tokens with the two before each earlier position, and
    # copies the token there. It uses the channels that rotate slowest, so distance hardly matters.
    q, k, v = qkv[: out.size(1)], *qkv[out.size(1) :].chunk(2)
    token, last, second_last = (torch.eye(width)[n : n + key] for n in (0, earlier, earlier + key))
    for rows, first, second in ((q, token, last), (k, last, second_last)):
        rows[size // 2 - key : size // 2], rows[size - key : size] = 3 * first, 3 * second
    query_gain.fill_(1.5)
    copied = min(size, own)
    v[:copied], out[:copied, :copied] = 0.5 * torch.eye(copied, width), 2 * torch.eye(copied)
