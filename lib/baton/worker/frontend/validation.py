"""Validates a job before it reaches the engine, where a bad one would harm all others. The API checks most too."""

import json

from baton.config.hf_config import is_encoder
from baton.config.plugins import installed_processors
from baton.config.spec import Role
from baton.protocol.job import (
    JOB_VERSION,
    MAX_CHOICES,
    MAX_GRAMMAR_CHARACTERS,
    MAX_HIDDEN_STATES,
    MAX_INPUTS,
    MAX_PROCESSOR_CHARACTERS,
    MAX_PROMPT_LOGPROBS,
    MAX_SALT_CHARACTERS,
    MAX_TOP_LOGPROBS,
    Job,
    LogitProcessorSpec,
)
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import JobDispatch
from baton.utils.errors import ModelReplacedError, RequestError, prompt_too_long


def check_dispatch(dispatch: JobDispatch, card: ModelCard, role: Role) -> None:
    _check_job(dispatch.job, card)
    room = [dispatch.bootstrap_host, dispatch.bootstrap_port, dispatch.bootstrap_room]
    has_room = room != [None] * 3
    if dispatch.job.processor and (role == "decode" or not has_room):
        _check_processor(dispatch.job.processor)
    if not has_room and (role == "decode" or not dispatch.job.inputs):
        return
    if dispatch.job.inputs:
        raise _invalid("bootstrap_room", "an embedding has no KV to hand over")
    if None in room:
        raise _invalid("bootstrap_room", "bootstrap_host, bootstrap_port and bootstrap_room are all needed")
    if len(dispatch.job.tokens()) < 2:
        raise _invalid("bootstrap_room", "a prompt of one token has no KV to hand over")


def _check_job(job: Job, card: ModelCard) -> None:
    if job.version != JOB_VERSION:
        raise _invalid("version", f"this worker reads job version {JOB_VERSION}, not {job.version}")
    if job.fingerprint != card.fingerprint:
        raise ModelReplacedError("unavailable", "This worker serves other weights than the request was made for.")
    if not job.matches_model(card.fingerprint, card.files_digest):
        message = "This worker has other tokenizer, template or pooling files than the request was made with."
        raise ModelReplacedError("unavailable", message)
    _check_choices(job)
    if not job.prompt:
        raise _invalid("prompt", "it is empty")
    _check_task(job, card)
    _check_media(job)
    if (longest := job.longest) >= card.context_tokens and not (job.inputs and _is_encoder(card)):
        raise prompt_too_long(longest, card.context_tokens)
    if longest - len(job.prompt) >= job.max_tokens and (job.max_tokens or job.begun):
        raise _invalid("max_tokens", "it leaves no token to generate")
    if len(job.cache_salt) > MAX_SALT_CHARACTERS:
        raise _invalid("cache_salt", f"it may have {MAX_SALT_CHARACTERS} characters at most")
    if len(job.grammar or "") > MAX_GRAMMAR_CHARACTERS:
        raise _invalid("grammar", f"it may have {MAX_GRAMMAR_CHARACTERS} characters at most")
    if job.hidden_states and (states := len(job.choices) * job.max_tokens) > MAX_HIDDEN_STATES:
        reason = f"they are kept for {MAX_HIDDEN_STATES} tokens of a prompt's answers, not {states}"
        raise _invalid("hidden_states", reason)
    _check_logprobs(job)
    named = [("prompt", job.prompt), ("logit_bias", list(job.sampling.logit_bias))]
    for name, ids in named + [("choices", job.choices[choice]) for choice in job.open_choices]:
        if ids and not 0 <= min(ids) <= max(ids) < card.vocab_size:
            raise _invalid(name, f"token ids must be from 0 to {card.vocab_size - 1}")


def _check_task(job: Job, card: ModelCard) -> None:
    if (task := "generate" if not job.inputs else "embed" if job.pooling else "rerank") not in card.tasks:
        raise _invalid("model", f"it cannot {task}")
    if not job.inputs:
        return
    if len(job.inputs) > (MAX_INPUTS if _is_encoder(card) else 1) or (job.max_tokens, job.choices) != (1, [[]]):
        raise _invalid("inputs", "there are too many, or the job asks for an answer too")
    fit = all(0 < each.length <= card.context_tokens for each in job.inputs)
    if not fit or sum(each.length for each in job.inputs) != len(job.prompt):
        raise _invalid("inputs", "each must fit the context, and together they must make the prompt")


def _is_encoder(card: ModelCard) -> bool:
    return "generate" not in card.tasks and is_encoder(json.loads(card.files["config.json"]))


def _check_media(job: Job) -> None:
    views = [view for each in job.media for view in each.views]
    edges = [0, *(edge for view in views for edge in (view.start, view.start + view.length)), len(job.prompt)]
    if job.media and (edges != sorted(edges) or not all(each.views for each in job.media)):
        raise _invalid("media", "its views must lie in the prompt, one after another")


def _check_choices(job: Job) -> None:
    count = len(job.choices)
    if not 1 <= count <= MAX_CHOICES:
        raise _invalid("choices", f"a job has from 1 to {MAX_CHOICES}")
    if len(job.ended) > count or not set(job.ended) <= set(range(count)):
        raise _invalid("ended", "it must list some of the job's choices")
    if not job.open_choices:
        raise _invalid("ended", "it leaves no choice open")


def _check_logprobs(job: Job) -> None:
    if job.logprobs is not None and not 0 <= job.logprobs <= MAX_TOP_LOGPROBS:
        raise _invalid("logprobs", f"it must be from 0 to {MAX_TOP_LOGPROBS}")
    if job.scored_from is None:
        return
    if job.begun or not 1 <= job.scored_from <= len(job.prompt):
        raise _invalid("scored_from", "it must be from 1 to the prompt's length, in a job that has no token yet")
    if (count := (len(job.prompt) - job.scored_from) * (1 + (job.logprobs or 0))) > MAX_PROMPT_LOGPROBS:
        raise _invalid("logprobs", f"a prompt may have {MAX_PROMPT_LOGPROBS} with their alternatives, not {count}")


def _check_processor(processor: LogitProcessorSpec) -> None:
    if len(processor.name) + len(processor.params) > MAX_PROCESSOR_CHARACTERS:
        raise _invalid("processor", f"its name and parameters may have {MAX_PROCESSOR_CHARACTERS} characters at most")
    if processor.name not in installed_processors():
        raise _invalid("processor", f"no logit processor named {processor.name[:100]!r} is installed")
    try:
        json.loads(processor.params)
    except (ValueError, RecursionError):
        raise _invalid("processor", "its parameters must be JSON") from None


def _invalid(field: str, reason: str) -> RequestError:
    return RequestError("invalid_request", f"{field}: {reason}.", field)
