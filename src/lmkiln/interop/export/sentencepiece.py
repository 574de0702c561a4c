"""A SentencePiece model as a tokenizer.json."""

import json
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from lmkiln.errors import LmkilnError
from lmkiln.interop.export.pieces import SPACE as SPACE

KIND = ModelProto.SentencePiece


def sentencepiece_json(model: bytes, end_of_text: str) -> dict[str, Any]:
    proto = ModelProto.FromString(model)
    rules, whole = proto.normalizer_spec, Tokenizer(_vocabulary(proto))
    steps: list[Any] = (
        [normalizers.Precompiled(table)] if (table := rules.precompiled_charsmap) else []
    )
    if rules.remove_extra_whitespaces:
        steps += [
            normalizers.Replace(Regex(r"\A +| +\z"), ""),
            normalizers.Replace(Regex(" +"), " "),
        ]
    steps += [normalizers.Prepend(SPACE)] * rules.add_dummy_prefix
    whole.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    whole.decoder = decoders.Sequence(undo + [decoders.Strip(" ", 1)] * rules.add_dummy_prefix)
    special = [p.piece for p in proto.pieces if p.type in (KIND.CONTROL, KIND.UNKNOWN)]
    whole.add_special_tokens(
        [AddedToken(name, normalized=False) for name in (*special, end_of_text)]
    )
    return dict(json.loads(whole.to_str()))


def _vocabulary(proto: Any) -> Any:
    spec, scores = proto.trainer_spec, {piece.piece: piece.score for piece in proto.pieces}
    if spec.model_type == TrainerSpec.UNIGRAM:
        return models.Unigram(list(scores.items()), spec.unk_id, spec.byte_fallback)
    if spec.model_type != TrainerSpec.BPE:
        raise LmkilnError(
            "Only a unigram or BPE SentencePiece model exports. Set export.formats=[]."
        )
    ids = {piece: n for n, piece in enumerate(scores)}
    merges = [  # it joins whichever neighbours make the piece of the highest score
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback
    )
