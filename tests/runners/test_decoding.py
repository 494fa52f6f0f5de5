"""The decoders and perplexity, against arithmetic and against transformers' own results."""

import copy
import itertools
import math

import pytest
import sacrebleu
import torch
import transformers
from launch import model_ranks, quiet
from sklearn.metrics import accuracy_score
from torch import nn

import steplog as sl
from steplog.runners import (
    BeamSearchRunner,
    ClassificationRunner,
    GreedyRunner,
    PerplexityRunner,
    TensorRunner,
    Trainer,
    evaluate,
)

PROMPTS = [[5, 9, 3, 7, 4], [8], [3, 3, 6], [11, 2], [4, 10, 9, 9]]


def chain(rows):
    """A language model whose row n holds the probabilities of the token after n."""
    return nn.Embedding.from_pretrained(torch.tensor(rows, dtype=torch.float64).log())


def test_an_ensemble_averages_probabilities_at_each_token():
    # Alone they would say 0 and 2, and the mean of their logarithms would say 1.
    members = [chain([[0.7, 0.3, 1e-9]] * 3), chain([[1e-9, 0.3, 0.7 - 1e-3]] * 2 + [[0, 0, 1]])]
    runners = [GreedyRunner(max_new_tokens=2), BeamSearchRunner(max_new_tokens=1, n_best=1)]
    found = evaluate(members, [[1], [2]], runners).outputs
    assert found["greedy"] == [[0, 0], [2, 2]]
    assert found["beam"][0] == [{"tokens": [0], "score": pytest.approx(math.log(0.35))}]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_beam_as_wide_as_the_search_space_finds_what_enumeration_does(penalty):
    rows = torch.rand(3, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rows = (rows / rows.sum(1, keepdim=True)).tolist()
    ended = [
        [*body, last]
        for length in range(3)
        for body in itertools.product([1, 2], repeat=length)
        for last in ([0, 1, 2] if length == 2 else [0])
    ]

    def score(tokens):
        steps = itertools.pairwise([1, *tokens])
        return sum(math.log(rows[a][b]) for a, b in steps) / len(tokens) ** penalty

    runner = BeamSearchRunner(
        beams=27, n_best=27, length_penalty=penalty, max_new_tokens=3, end_token=0
    )
    (found,) = evaluate(chain(rows), [[1]], runner).outputs["beam"]
    assert [each["score"] for each in found] == pytest.approx(sorted(map(score, ended))[::-1])
    assert [score(each["tokens"]) for each in found] == pytest.approx([e["score"] for e in found])


class Summing(nn.Module):
    """The next token is the sum of those that it is shown, and of a source, modulo 13."""

    def forward(self, *tensors):
        *source, tokens = tensors
        total = tokens.cumsum(1) + sum(each.sum(1, keepdim=True) for each in source)
        return nn.functional.one_hot(total % 13, 13).float()


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("context", [None, 2])
def test_a_plain_module_sees_its_own_prompt_and_no_more_than_its_context(batch_size, context):
    def continued(prompt):
        tokens = list(prompt)
        while len(tokens) < len(prompt) + 6 and tokens[len(prompt) :][-1:] not in ([3], [4]):
            tokens.append(sum(tokens[-(context or 99) :]) % 13)
        return tokens[len(prompt) :]

    runner = GreedyRunner(max_new_tokens=6, end_token=[3, 4], context_length=context)
    found = evaluate(Summing(), PROMPTS, runner, batch_size=batch_size).outputs["greedy"]
    assert found == list(map(continued, PROMPTS))


def test_a_plain_encoder_decoder_gets_its_source_and_the_tokens_so_far():
    runner = GreedyRunner(max_new_tokens=3, start_token=1, end_token=6)
    found = evaluate(Summing(), [[1, 1], [3]], runner).outputs["greedy"]
    assert found == [[3, 6], [4, 8, 3]]


def tiny(kind):
    torch.manual_seed(0)
    ids = {"vocab_size": 12, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 2}
    if kind == "gpt2":
        config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **ids)
        model = transformers.GPT2LMHeadModel(config)
    elif kind == "mamba":
        config = transformers.MambaConfig(hidden_size=16, num_hidden_layers=2, state_size=4, **ids)
        model = transformers.MambaForCausalLM(config)
    elif kind == "bart":  # It cannot be told the positions of its tokens.
        sizes = {"d_model": 16, "decoder_layers": 2, "encoder_layers": 2, "decoder_ffn_dim": 16}
        config = transformers.BartConfig(forced_eos_token_id=None, **sizes, **ids)
        model = transformers.BartForCausalLM(config)
    elif kind == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=2, **sizes, **ids)
        )
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(decoder_start_token_id=0, **sizes, **ids)
        )
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.6)  # So that outputs vary, and end at various lengths.
    return model.eval()


def generated(model, prompt, **options):
    """What `generate` gives for one prompt alone: lists of new tokens, and their scores."""
    ids = torch.tensor([prompt])
    done = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    end = model.generation_config.eos_token_id
    rows = done.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    rows = [row[: row.index(end) + 1] if end in row else row for row in rows]
    return rows, getattr(done, "sequences_scores", None)


def assert_decodes_like_generate(model, prompts, penalty=1.0, tokens=12, members=1):
    runners = [
        GreedyRunner(max_new_tokens=tokens),
        BeamSearchRunner(max_new_tokens=tokens, beams=3, n_best=3, length_penalty=penalty),
    ]
    examples = [{"input_ids": prompt} for prompt in prompts]
    found = evaluate([model] * members, examples, runners, batch_size=4).outputs
    beam = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": penalty}
    for prompt, greedy, best in zip(prompts, found["greedy"], found["beam"], strict=True):
        assert [greedy] == generated(model, prompt, max_new_tokens=tokens)[0]
        rows, scores = generated(model, prompt, max_new_tokens=tokens, **beam)
        assert [each["tokens"] for each in best] == rows
        assert [each["score"] for each in best] == pytest.approx(scores.tolist(), abs=1e-3)
    return found


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize(("penalty", "members"), [(0.0, 1), (1.0, 2), (2.0, 1)])
def test_decoding_is_generates_token_for_token(kind, penalty, members):
    found = assert_decodes_like_generate(tiny(kind), PROMPTS, penalty, members=members)
    assert len({tuple(each) for each in found["greedy"]}) > 1


@pytest.mark.parametrize("kind", ["mamba", "bart"])
def test_models_that_take_no_positions_decode_like_generate(kind):
    assert_decodes_like_generate(tiny(kind), PROMPTS, tokens=6)  # a ragged batch, and one prompt


def test_a_language_models_accuracy_and_loss_are_of_the_next_token():
    model, examples = tiny("gpt2"), [{"input_ids": p, "labels": p} for p in PROMPTS]
    hits = [
        guess == token
        for p in PROMPTS
        for guess, token in zip(
            model(torch.tensor([p])).logits[0].argmax(1).tolist(), p[1:], strict=False
        )
    ]
    found = evaluate(model, examples, ClassificationRunner(), scores={"sk": accuracy_score})
    assert found.losses["labels/loss"] == pytest.approx(own_loss(model, examples), rel=1e-5)
    assert found.losses["labels/accuracy"] == found.scores["labels/sk"] == sum(hits) / len(hits)


def test_with_a_cache_the_model_gets_each_token_once():
    model, widths = tiny("gpt2"), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: widths.append(tuple(args[0].shape))
    )
    evaluate(model, PROMPTS[:1], BeamSearchRunner(max_new_tokens=3, end_token=()))
    assert widths == [(1, 5), (4, 1), (4, 1)]


def test_settings_of_generate_that_are_not_applied_are_named():
    model = tiny("gpt2")
    model.generation_config.no_repeat_ngram_size = 3
    with pytest.warns(UserWarning, match="does not apply no_repeat_ngram_size"):
        evaluate(model, PROMPTS, GreedyRunner(max_new_tokens=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BeamSearchRunner(beams=2, n_best=3), "needs as many beams"),
        (lambda: GreedyRunner(max_new_tokens=0), "max_new_tokens must be 1 or more"),
        (lambda: evaluate(Summing(), [[1], []], GreedyRunner()), "empty prompt"),
        (lambda: evaluate(Summing(), [[0.5]], GreedyRunner()), "token ids"),
    ],
)
def test_a_mistake_names_its_cure(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def own_loss(model, examples):
    """The token-weighted mean of the model's own loss, on each example alone."""
    total = count = 0
    for example in examples:
        labels = example.get("labels", example["input_ids"])
        tokens = len(labels) - (not model.config.is_encoder_decoder)
        if tokens:
            ids = torch.tensor([example["input_ids"]])
            total += model(ids, labels=torch.tensor([labels])).loss.item() * tokens
            count += tokens
    return total / count


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_the_loss_is_the_models_own(kind):
    model, examples = tiny(kind), [{"input_ids": prompt} for prompt in PROMPTS]
    if kind == "t5":
        examples = [{"input_ids": a, "labels": b} for a, b in itertools.pairwise(PROMPTS)]
    for batch_size in (1, 4):
        found = evaluate(model, examples, PerplexityRunner(), batch_size=batch_size)
        assert found.losses["tokens/loss"] == pytest.approx(own_loss(model, examples), rel=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_padding_on_the_left_changes_nothing(kind):
    def left(examples):
        ids = torch.tensor([[0] * (6 - len(each)) + each for each in examples])
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    model, runners = tiny(kind), [PerplexityRunner(), GreedyRunner(max_new_tokens=5)]
    found = evaluate(model, PROMPTS, runners, collate_fn=left)
    expected = evaluate(model, PROMPTS, runners, batch_size=1)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)
    assert found.outputs["greedy"] == expected.outputs["greedy"]


def test_an_encoders_and_a_decoders_tensors_each_have_their_own_length():
    examples = [{"input_ids": [3, 4], "labels": [5]}, {"input_ids": [3], "labels": [5, 6]}]
    runners = [
        TensorRunner("a", "encoder.final_layer_norm"),
        TensorRunner("b", lambda output: output.encoder_last_hidden_state),
        TensorRunner("c", "decoder.final_layer_norm"),
    ]
    found = evaluate(tiny("t5"), examples, runners).outputs
    assert [list(map(len, found[name])) for name in "abc"] == [[2, 1], [2, 1], [1, 2]]


@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_padding_changes_a_classifiers_loss_neither_in_evaluation_nor_in_training(kind, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 12}
    sizes |= {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = getattr(transformers, f"{kind}Config")(initializer_range=1.0, pad_token_id=1, **sizes)
    model = getattr(transformers, f"{kind}ForSequenceClassification")(config)
    examples = [{"input_ids": p, "labels": len(p) % 2} for p in PROMPTS]
    losses = [model(torch.tensor([p]), labels=torch.tensor([len(p) % 2])).loss for p in PROMPTS]
    expected = pytest.approx(sum(losses).item() / len(losses), rel=1e-4)
    with_text = [each | {"text": "unused"} for each in examples]
    assert evaluate(model, with_text, ClassificationRunner()).losses["labels/loss"] == expected
    with sl.Run(tmp_path, loggers=[], health=False) as run:
        optimizer = torch.optim.SGD(model.parameters())
        trainer = Trainer(run, model, optimizer, lambda model, batch: model(**batch).loss)
        trainer.fit(examples, steps=1, batch_size=5)
        assert run.compute()["train/loss"] == expected


def test_sharded_hugging_face_models_decode_on_uneven_ranks():
    def outputs(model):
        runners = [GreedyRunner(max_new_tokens=9), BeamSearchRunner(max_new_tokens=9, beams=2)]
        return evaluate(model, PROMPTS, runners, batch_size=1).outputs

    def job(rank):
        from torch.distributed._composable.fsdp import fully_shard

        found = []
        for model in map(tiny, ("llama", "t5")):
            blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
            for module in [*blocks, model]:
                fully_shard(module)
            found.append(outputs(model))
        return found

    assert quiet(model_ranks(2, job)) == [[outputs(tiny("llama")), outputs(tiny("t5"))]] * 2


def pretrained(name, kind):
    try:
        return kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_distilgpt2():
    model, tokenizer = pretrained("distilbert/distilgpt2", transformers.AutoModelForCausalLM)
    texts = ["The capital of France is", "Once", "A logger that never waits for the device will"]
    prompts = tokenizer(texts)["input_ids"]
    examples = [{"input_ids": prompt} for prompt in prompts]
    found = evaluate(model, examples, PerplexityRunner()).losses["tokens/perplexity"]
    assert found == pytest.approx(math.exp(own_loss(model, examples)), rel=1e-4)
    assert_decodes_like_generate(model, prompts)


def test_t5_small():
    model, tokenizer = pretrained("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)
    texts = ["Thank you.", "The house is wonderful.", "We measured the loss on three machines."]
    prompts = tokenizer([f"translate English to German: {text}" for text in texts])["input_ids"]
    assert_decodes_like_generate(model, prompts, tokens=20)

    example = {"input_ids": prompts[1], "target": "Das Haus ist wunderbar."}
    runner = BeamSearchRunner(
        postprocess=lambda ids: tokenizer.batch_decode(ids, skip_special_tokens=True)
    )
    found = evaluate(model, [example], runner, scores={"bleu": sacrebleu.corpus_bleu})
    assert found.scores == {"beam/bleu": pytest.approx(100)}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_decoding_on_a_gpu_gives_the_same_tokens(kind):
    model, runners = tiny(kind), [GreedyRunner(max_new_tokens=9), BeamSearchRunner()]
    on_gpu = evaluate(copy.deepcopy(model).double().cuda(), PROMPTS, runners)
    assert on_gpu.outputs == evaluate(model.double(), PROMPTS, runners).outputs
