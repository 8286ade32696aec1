"""Each framework's usual tool-calling agent. Nothing here knows of meshtrace."""

import asyncio
import sys
import time

NAME, URL = sys.argv[1:]
QUESTION = "What is the rate for 5 years?"


def look_up_rate(years: int) -> str:
    """The deposit rate for a term."""
    time.sleep(0.2)
    return "6%"


def langchain_agent():
    from langchain.agents import create_agent
    from langchain_ollama import ChatOllama

    return create_agent(ChatOllama(model="smol", base_url=URL), [look_up_rate], name="advisor")


def langchain():
    return langchain_agent().invoke({"messages": [QUESTION]})["messages"][-1].content


async def langchain_streamed():
    return [
        state async for state in langchain_agent().astream({"messages": [QUESTION]}, stream_mode="values")
    ][-1]["messages"][-1].content


async def llama_index():
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.ollama import Ollama

    model = Ollama("smol", base_url=URL, context_window=4096)
    return await FunctionAgent(name="advisor", tools=[look_up_rate], llm=model).run(QUESTION)


def pydantic_agent():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all()
    return Agent(
        OpenAIChatModel("smol", provider=OpenAIProvider(f"{URL}/v1", api_key="none")), tools=[look_up_rate]
    )


def pydantic_ai():
    advisor = pydantic_agent()
    return advisor.run_sync(QUESTION).output


async def pydantic_ai_iterated():
    advisor = pydantic_agent()
    async with advisor.iter(QUESTION) as run:
        [node async for node in run]
    return run.result.output


def sdk_agent(model=None):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    model = model or agents.OpenAIChatCompletionsModel(
        "smol", openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none")
    )
    return agents.Runner, agents.Agent("advisor", model=model, tools=[agents.function_tool(look_up_rate)])


def openai_agents():
    runner, agent = sdk_agent()
    return runner.run_sync(agent, QUESTION).final_output


async def openai_agents_streamed():
    runner, agent = sdk_agent()
    result = runner.run_streamed(agent, QUESTION)
    [event async for event in result.stream_events()]
    return result.final_output


async def litellm():
    from agents.extensions.models.litellm_model import LitellmModel

    runner, agent = sdk_agent(LitellmModel("ollama_chat/smol", base_url=URL))
    return (await runner.run(agent, QUESTION)).final_output


result = globals()[NAME]()
print(asyncio.run(result) if asyncio.iscoroutine(result) else result)
