"""Anthropic's, LangChain's and Prometheus's clients against the default model: other_clients.py URL KEY"""

import sys
import unittest
import urllib.request
from typing import Literal

import anthropic
import pydantic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from prometheus_client.parser import text_string_to_metric_families

URL, KEY = sys.argv[1:3]
ROOT = URL.removesuffix("/v1")
QUESTION = "What is the capital of France?"


class City(pydantic.BaseModel):
    """Looks up a city."""

    name: Literal["Paris", "Rome"]
    is_capital: bool


class Anthropic(unittest.TestCase):
    client = anthropic.Anthropic(base_url=ROOT, api_key=KEY)

    def asked(self, *later):
        messages = [{"role": "user", "content": QUESTION}, *later]
        return {"model": "any", "messages": messages, "max_tokens": 200, "extra_body": {"seed": 1}}

    def test_whole_and_streamed(self):
        whole = self.client.messages.create(**self.asked())
        self.assertIn("Paris", whole.content[0].text)
        with self.client.messages.stream(**self.asked()) as stream:
            streamed = stream.get_final_message()
        self.assertEqual(
            (streamed.content[0].text, streamed.stop_reason), (whole.content[0].text, "end_turn")
        )
        count = self.client.messages.count_tokens(model="any", messages=self.asked()["messages"])
        self.assertEqual(count.input_tokens, whole.usage.input_tokens + whole.usage.cache_read_input_tokens)

    def test_tools(self):
        tools = [{"name": "city", "input_schema": City.model_json_schema()}]
        with self.client.messages.stream(**self.asked(), tools=tools, tool_choice={"type": "any"}) as stream:
            message = stream.get_final_message()
        self.assertEqual(message.stop_reason, "tool_use")
        City.model_validate(message.content[0].input)
        result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": "Paris"}
        later = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        self.assertTrue(self.client.messages.create(**self.asked(*later), tools=tools).content)

    def test_a_wrong_key(self):
        with self.assertRaises(anthropic.AuthenticationError) as caught:
            self.client.with_options(api_key="wrong").messages.create(**self.asked())
        self.assertEqual(caught.exception.body["type"], "error")


class LangChain(unittest.TestCase):
    model = ChatOpenAI(base_url=URL, api_key=KEY, seed=1)

    def test_with_structured_output(self):
        self.assertIsInstance(self.model.with_structured_output(City).invoke(QUESTION), City)
        by_call = self.model.with_structured_output(City, method="function_calling")
        self.assertIsInstance(by_call.invoke(QUESTION), City)

    def test_bind_tools(self):
        chunks = list(self.model.bind_tools([City], tool_choice="any").stream(QUESTION))
        message = sum(chunks[1:], chunks[0])
        City.model_validate(message.tool_calls[0]["args"])
        result = ToolMessage("Paris", tool_call_id=message.tool_calls[0]["id"])
        answer = self.model.bind_tools([City]).invoke([HumanMessage(QUESTION), message, result])
        self.assertTrue(answer.content or answer.tool_calls)


class Prometheus(unittest.TestCase):
    def test_the_page_parses(self):
        request = urllib.request.Request(f"{ROOT}/metrics", headers={"x-api-key": KEY})
        families = text_string_to_metric_families(urllib.request.urlopen(request).read().decode())
        kinds = {family.name: family.type for family in families}
        self.assertEqual(kinds["vllm:inter_token_latency_seconds"], "histogram")
        self.assertNotIn("unknown", kinds.values())


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
