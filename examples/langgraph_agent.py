"""A LangGraph graph, with no meshtrace in the code. Its run is one request, and its tool has its own name.

meshtrace run -- python examples/langgraph_agent.py llama3.2
"""

import sys
from typing import TypedDict

from langchain_core.tools import tool
from langchain_ollama import ChatOllama
from langgraph.graph import START, StateGraph

model = ChatOllama(model=sys.argv[1] if len(sys.argv) > 1 else "llama3.2", num_predict=48)


class State(TypedDict, total=False):
    principal: float
    value: float
    answer: str


@tool
def project(principal: float, years: int, rate: float) -> float:
    """The value of a deposit after compound interest."""
    return principal * (1 + rate) ** years


def calculate(state: State) -> State:
    return {"value": project.invoke({"principal": state["principal"], "years": 5, "rate": 0.06})}


def explain(state: State) -> State:
    return {
        "answer": model.invoke(
            f"Tell a saver that their deposit will grow to INR {state['value']:,.0f}."
        ).content
    }


graph = (
    StateGraph(State).add_sequence([calculate, explain]).add_edge(START, "calculate").compile(name="advisor")
)
print(graph.invoke({"principal": 2_500_000})["answer"])
