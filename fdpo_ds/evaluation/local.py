"""A Hugging Face model that runs on this machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from fdpo_ds.data.messages import Messages, turn
from fdpo_ds.data.rendering import Renderer
from fdpo_ds.errors import UserError
from fdpo_ds.evaluation.replies import Reply, Request, Responder, Store
from fdpo_ds.evaluation.settings import GenerationSettings
from fdpo_ds.evaluation.templates import defused
from fdpo_ds.evaluation.workers import decode_everywhere
from fdpo_ds.model.devices import dtype_on, visible_devices
from fdpo_ds.model.families import context_limit
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.sampling import Draft
from fdpo_ds.storage import hash_values


class LocalModel(Responder):
    def __init__(
        self, files: ModelFiles, tokenizer: Any, name: str, stores: Path, settings: GenerationSettings
    ) -> None:
        self.name, self.tokenizer = name, tokenizer
        self._files, self._settings, self._renderer = files, settings, Renderer(tokenizer)
        self._dtype = dtype_on(visible_devices()[0], settings.dtype)
        config = AutoConfig.from_pretrained(files.base, trust_remote_code=files.settings.trust_remote_code)
        self._context = (
            context_limit(config) or getattr(config.get_text_config(), "max_position_embeddings", 0) or 2**31
        )
        has_own = (files.base / "generation_config.json").exists()
        stated = (GenerationConfig.from_pretrained(files.base) if has_own else config.get_text_config()).eos_token_id
        self._end_tokens = set(stated if isinstance(stated, list) else [stated]) - {None}
        self._end_tokens |= set(tokenizer.convert_tokens_to_ids(self._renderer.terminators))
        text = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, sorted(self._end_tokens)
        self.identity = hash_values(files.fingerprint, str(self._dtype), *text)
        self.store = Store(stores / self.identity)

    def _respond(self, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
        drafts = []
        for index, request in enumerate(requests):
            prompt = self._tokens(request.prompt)
            if len(prompt) >= self._context:
                yield request, Reply(failure=f"the prompt is longer than the model's {self._context:,} tokens")
                continue
            room, watched = self._context - len(prompt), list(map(self._spellings, request.labels))
            sampling = request.temperature, request.top_p, request.seed or 0
            drafts.append(Draft(index, prompt, min(request.max_tokens, room), *sampling, watched))
        for draft in (
            decode_everywhere(self._files, self._dtype, drafts, self._end_tokens, self._settings) if drafts else ()
        ):
            request = requests[draft.index]
            text = self.tokenizer.decode(draft.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            reply = Reply(text, not draft.has_stopped, dict(zip(request.labels, draft.watched_logps, strict=True)))
            self.store.add(request, reply)
            yield request, reply

    def _tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt[0], int):
            return prompt
        if not self.tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template, so it cannot take part in a conversation.")
        return self.tokenizer(self._render(prompt), add_special_tokens=False, verbose=False).input_ids

    def _render(self, messages: Messages) -> str:
        return self._renderer.prompt(messages, {})

    def _spellings(self, label: str) -> list[int]:
        """With and without a leading space. SentencePiece adds one to a text's start, and none after a line break."""
        return list(
            {self.tokenizer(start + label, add_special_tokens=False).input_ids[-1] for start in ("", " ", "\n")}
        )


class LocalJudge(LocalModel):
    def _render(self, messages: Messages) -> str:
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        messages = [message | {"content": defused(message["content"], special)} for message in messages]
        # A verdict is read from the first token, where a thinking block would start.
        arguments = {"enable_thinking": False}
        try:
            return self._renderer.prompt(messages, arguments)
        except UserError:
            # Some templates, such as Gemma 2's, take no system message.
            joined = "\n\n".join(message["content"] for message in messages)
            return self._renderer.prompt([turn("user", joined)], arguments)
