"""The official client against a running server of the default model: openai_client.py URL KEY"""

import math
import sys
import unittest
from typing import Literal

import openai
import pydantic

URL, KEY = sys.argv[1:3]
client = openai.OpenAI(base_url=URL, api_key=KEY, max_retries=0)
QUESTION = [
    {
        "role": "user",
        "content": [{"type": "text", "text": "What is the capital of France? Answer in one word."}],
    }
]


class City(pydantic.BaseModel):
    """Looks up a city."""

    name: Literal["Paris", "Rome"]
    is_capital: bool


def chat(**options):
    return client.chat.completions.create(model="any", messages=QUESTION, temperature=0, **options)


def complete(**options):
    return client.completions.create(model="any", temperature=0, **options)


class Client(unittest.TestCase):
    def test_models(self):
        self.assertEqual([model.id for model in client.models.list()], ["SmolLM2-135M-Instruct"])
        self.assertEqual(client.models.retrieve("SmolLM2-135M-Instruct").owned_by, "plateau")

    def test_completion(self):
        answer = complete(prompt="One, two, three,", max_tokens=20, stop=" six", seed=None)
        self.assertEqual((answer.choices[0].text, answer.choices[0].finish_reason), (" four, five,", "stop"))
        self.assertEqual(
            answer.usage.total_tokens, answer.usage.prompt_tokens + answer.usage.completion_tokens
        )

    def test_chat_whole_and_streamed(self):
        whole = chat(max_completion_tokens=30)
        self.assertIn("Paris", whole.choices[0].message.content)
        self.assertEqual(
            (whole.choices[0].message.role, whole.choices[0].finish_reason), ("assistant", "stop")
        )
        *chunks, last = chat(stream=True, stream_options={"include_usage": True})
        self.assertEqual(
            "".join(c.choices[0].delta.content or "" for c in chunks), whole.choices[0].message.content
        )
        self.assertEqual(last.usage.completion_tokens, whole.usage.completion_tokens)

    def test_the_stream_helper(self):
        with client.chat.completions.stream(model="any", messages=QUESTION, temperature=0, n=2) as stream:
            choices = stream.get_final_completion().choices
        self.assertEqual(["Paris" in choice.message.content for choice in choices], [True, True])

    def test_chat_logprobs(self):
        choice = chat(max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
        self.assertEqual(choice.finish_reason, "length")
        self.assertEqual(
            b"".join(bytes(t.bytes) for t in choice.logprobs.content).decode(), choice.message.content
        )
        for token in choice.logprobs.content:
            self.assertEqual((len(token.top_logprobs), token.top_logprobs[0].token), (3, token.token))
            self.assertLessEqual(sum(math.exp(top.logprob) for top in token.top_logprobs), 1.0001)

    def test_echo_scores_the_prompt(self):
        choice = complete(prompt="One, two, three", max_tokens=0, echo=True, logprobs=1).choices[0]
        self.assertEqual(
            (choice.text, "".join(choice.logprobs.tokens)), ("One, two, three", "One, two, three")
        )
        self.assertEqual(choice.logprobs.text_offset, [0, 3, 4, 8, 9])
        self.assertIsNone(choice.logprobs.token_logprobs[0])
        self.assertGreater(choice.logprobs.token_logprobs[-1], -2)

    def test_logit_bias(self):
        self.assertEqual(complete(prompt="One,", max_tokens=3, logit_bias={"17": 100}).choices[0].text, "!!!")

    def test_parse(self):
        answer = client.chat.completions.parse(model="any", messages=QUESTION, response_format=City)
        self.assertIsInstance(answer.choices[0].message.parsed, City)

    def test_a_tool_is_called_and_its_result_is_read(self):
        tools = [openai.pydantic_function_tool(City)]
        with client.chat.completions.stream(
            model="any", messages=QUESTION, tools=tools, tool_choice="required", seed=1
        ) as stream:
            choice = stream.get_final_completion().choices[0]
        call = choice.message.tool_calls[0]
        self.assertEqual((choice.finish_reason, type(call.function.parsed_arguments)), ("tool_calls", City))
        result = {"role": "tool", "tool_call_id": call.id, "content": "Paris is the capital."}
        answer = client.chat.completions.create(
            model="any", messages=[*QUESTION, choice.message, result], tools=tools, temperature=0
        )
        self.assertIn("Paris", str(answer.choices[0].message))

    def test_responses(self):
        asked = {"model": "any", "input": "What is the capital of France?", "temperature": 0}
        whole = client.responses.create(**asked)
        self.assertIn("Paris", whole.output_text)
        with client.responses.stream(**asked) as stream:
            self.assertEqual(stream.get_final_response().output_text, whole.output_text)
        self.assertIsInstance(client.responses.parse(**asked, text_format=City).output_parsed, City)
        with client.responses.stream(
            **asked, tools=[openai.pydantic_function_tool(City)], tool_choice="required"
        ) as stream:
            self.assertIsInstance(stream.get_final_response().output[0].parsed_arguments, City)

    def test_embeddings(self):
        texts = ["The cat sat on the mat.", "A cat lay on the rug.", "for (int i = 0; i < n; i++)"]
        cat, other_cat, code = (
            item.embedding for item in client.embeddings.create(model="any", input=texts).data
        )
        self.assertLess(math.dist(cat, other_cat), math.dist(cat, code))
        plain = client.embeddings.create(model="any", input=texts[0], encoding_format="float")
        self.assertLess(math.dist(plain.data[0].embedding, cat), 1e-6)

    def test_errors(self):
        with self.assertRaises(openai.BadRequestError) as caught:
            chat(tools=[{"type": "function", "function": {"name": "no spaces"}}])
        self.assertEqual(caught.exception.param, "tools")
        with self.assertRaises(openai.BadRequestError) as caught:
            complete(prompt="word " * 9000, stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.NotFoundError):
            client.models.retrieve("other")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
