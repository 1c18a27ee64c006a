"""A taskset whose harness chats for three turns. Env-server workers import it by name."""

import httpx
import verifiers.v1 as vf
from verifiers.v1 import Harness, HarnessConfig, ProgramResult


class ChatTaskset(vf.Taskset[vf.Task[vf.TaskData], vf.TasksetConfig]):
    def load(self):
        return [vf.Task(vf.TaskData(idx=0, prompt="What day is it?"), self.config.task)]


class ChatHarness(Harness[HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data=None):
        messages = []
        async with httpx.AsyncClient(
            headers={"Authorization": f"Bearer {secret}"}, timeout=60, trust_env=False
        ) as http:
            for text in (trace.task.data.prompt, "And tomorrow?", "Thank you."):
                messages.append({"role": "user", "content": text})
                reply = await http.post(f"{endpoint}/chat/completions", json={"model": ctx.model, "messages": messages})
                if not reply.is_success:
                    return ProgramResult(exit_code=1, stdout="", stderr=reply.text)
                messages.append(reply.json()["choices"][0]["message"])
        return ProgramResult(exit_code=0, stdout="", stderr="")


__all__ = ["ChatHarness", "ChatTaskset"]
