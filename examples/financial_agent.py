"""A small financial agent: an admission limit, two deterministic tools and three model decisions in JSON.

python examples/financial_agent.py --model llama3.2                    # Ollama
python examples/financial_agent.py --url http://127.0.0.1:8080/v1      # llama-server, vLLM
"""

import argparse
import json
import re
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import meshtrace

QUESTION = "Project INR 25 lakh for five years at 6%"
UNITS = {"lakh": 100_000, "crore": 10_000_000}
TASK = {"task": {"enum": ["projection", "other"]}}
TERMS = {"years": {"type": "integer", "minimum": 1, "maximum": 99}, "percent": {"type": "number"}}
ANSWER = {"rupees": {"type": "integer"}}


class ContractError(Exception):
    """Its message is recorded as the reason, so it holds nothing of the user's."""


@meshtrace.tool
def parse_amount(question: str) -> float:
    found = re.search(r"INR\s*(\d[\d,]*\.?\d*)\s*(lakh|crore)?", question, re.IGNORECASE)
    if not found:
        return 0
    return float(found[1].replace(",", "")) * UNITS.get((found[2] or "").lower(), 1)


@meshtrace.tool
def project(principal: float, years: int, rate: float) -> float:
    return principal * (1 + rate) ** years


class Advisor:
    def __init__(self, url: str, model: str, slots: int) -> None:
        self.url = url.rstrip("/")
        self.model = model
        self.slots = threading.Semaphore(slots)

    @meshtrace.request
    def answer(self, question: str) -> str:
        with meshtrace.admit(self.slots):
            try:
                return self.work_out(question)
            except ContractError as broken:
                meshtrace.reject(str(broken))
                return f"I cannot answer that reliably ({broken})."

    def work_out(self, question: str) -> str:
        task = self.decide("Is this request a projection of savings, or some other task?", question, TASK)
        principal = parse_amount(question)
        if task["task"] != "projection" or not principal:
            raise ContractError("not a projection")

        terms = self.decide("Give the number of years and the interest rate in percent.", question, TERMS)
        if terms["percent"] not in map(float, re.findall(r"(\d+\.?\d*)\s*%", question)):
            raise ContractError("the rate is not the question's")
        value = round(project(principal, terms["years"], terms["percent"] / 100))

        stated = self.decide("Give the projected value.", f"The projected value is {value} rupees.", ANSWER)
        with meshtrace.assembly():
            if stated["rupees"] != value:
                raise ContractError("the answer is not the tool's")
            return f"INR {principal:,.0f} grows to INR {value:,} in {terms['years']} years."

    def decide(self, instruction: str, text: str, fields: dict) -> dict:
        with meshtrace.prompt_prep():
            schema = {
                "type": "object",
                "properties": fields,
                "required": list(fields),
                "additionalProperties": False,
            }
            messages = [{"role": "user", "content": f"{text}\n{instruction} Answer in JSON."}]
        try:
            decision = json.loads(self.chat(messages, schema))
        except ValueError:
            raise ContractError("the decision is not JSON") from None
        if not isinstance(decision, dict) or decision.keys() != fields.keys():
            raise ContractError("the decision lacks a field")
        return decision

    def chat(self, messages: list, schema: dict) -> str:
        """Plain HTTP, with no marker: meshtrace sees the call on the wire, whatever the client."""
        body = {"model": self.model, "messages": messages, "stream": False}
        if self.url.endswith("/v1"):
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "decision", "schema": schema},
            }
            reply = self.post("/chat/completions", body | {"temperature": 0, "max_tokens": 48})["choices"][0]
        else:
            reply = self.post(
                "/api/chat", body | {"format": schema, "options": {"temperature": 0, "num_predict": 48}}
            )
        return reply["message"]["content"]

    def post(self, path: str, body: dict) -> dict:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.load(response)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--url", default="http://127.0.0.1:11434")
    parser.add_argument("--model", default="llama3.2")
    parser.add_argument("--callers", type=int, default=1, help="how many ask at once")
    parser.add_argument("--slots", type=int, default=2, help="how many are admitted at once")
    arguments = parser.parse_args()

    meshtrace.init(service_name="advisor")
    advisor = Advisor(arguments.url, arguments.model, arguments.slots)
    try:
        with ThreadPoolExecutor(arguments.callers) as callers:
            for answer in callers.map(advisor.answer, [arguments.question] * arguments.callers):
                print(answer)
    except urllib.error.URLError as error:
        parser.exit(1, f"{arguments.url} did not answer for the model {arguments.model}: {error}\n")


if __name__ == "__main__":
    main()
