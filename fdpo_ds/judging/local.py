"""A chat model in this process, prompted as a judge."""

from fdpo_ds.common.errors import UserError
from fdpo_ds.data.messages import Messages, turn
from fdpo_ds.generation.local import LocalModel, special_tokens
from fdpo_ds.judging.prompts import defused


class LocalJudgeModel(LocalModel):
    def _render(self, messages: Messages) -> str:
        special = special_tokens(self.tokenizer)
        messages = [message | {"content": defused(message["content"], special)} for message in messages]
        # Without thinking, the verdict is the first token: it takes one forward pass and has a probability.
        arguments = {"enable_thinking": False}
        try:
            return self._renderer.prompt(messages, arguments)
        except UserError:
            # Some templates, such as Gemma 2's, take no system message.
            joined = "\n\n".join(message["content"] for message in messages)
            return self._renderer.prompt([turn("user", joined)], arguments)
