import aiohttp
import openai
import pytest


@pytest.fixture
async def client(url):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
        yield client


@pytest.fixture
async def http(url):
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        yield http
