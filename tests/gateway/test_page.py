"""The chat page, in Chromium."""

import json
from functools import partial

import pytest
from playwright.sync_api import expect

from tests import sabotage
from tests.browser import HOSTILE
from tests.gateway.callers import metric, start_gateway
from tests.swarm import wait_until

pytestmark = pytest.mark.slow

STORED_IN_FORMAT_1 = {"id": "a", "updated": 1, "messages": [{"role": "user", "content": "Old question"}]}


@pytest.fixture(scope="module")
def gateway(shared, babbler):
    shared.serve(babbler, "0:8")
    return start_gateway(shared, babbler)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def set_up(page, **fields):
    page.get_by_role("button", name="Settings").press("Enter")
    for name, value in fields.items():
        page.locator(f"dialog [name={name}]").fill(str(value))
    page.get_by_role("button", name="Save").press("Enter")


def show_answer(page, gateway, text):
    page.goto(gateway.url)
    chat = STORED_IN_FORMAT_1 | {"messages": [*STORED_IN_FORMAT_1["messages"], {"role": "assistant", "content": text}]}
    page.evaluate(
        "chat => Object.assign(localStorage, {'tepals.chat.v1.a': chat, 'tepals.chat.v1.b': '{'})", json.dumps(chat)
    )
    page.reload()
    page.get_by_role("button", name="Old question", exact=True).click()
    return page.locator(".prose")


def test_a_conversation_follows_its_settings_and_is_kept(gateway, page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(gateway.url)
    expect(page.locator("#composer")).to_contain_text("servers can read your prompts")
    set_up(page, system="Be brief.", seed=4, max_tokens=8, temperature=1)
    send(page, HOSTILE + "W" * 100)
    expect(page.locator("article footer")).to_contain_text("tokens/s · cut short by the token limit")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": HOSTILE + "W" * 100}]
    expected = (
        gateway.api.chat.completions.create(model="m", messages=messages, seed=4, max_tokens=8).choices[0].message
    )
    expect(page.locator(".prose")).to_have_text(expected.content)
    expect(page.locator("#route")).to_contain_text("0:8 on …")
    assert page.locator("#messages img").count() == 0 and page.evaluate("document.documentElement.scrollWidth") == 360

    page.reload()
    with page.expect_request("**/completions") as request:
        send(page, "And then?")
    assert request.value.post_data_json["messages"][:3] == [
        *messages,
        {"role": "assistant", "content": expected.content},
    ]
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".welcome")).to_be_visible()
    page.get_by_role("button", name="Chats").click()
    page.evaluate("window.confirm = () => true")
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#chats li")).to_have_count(0)


def test_markdown_is_drawn(gateway, page):
    text = "# Title\nSome **bold *and* more**, `a*b*c`, snake_case_name and [a link](https://x.example/a_(b)).\n\n"
    text += (
        "3. one\n   - inner\n\n4. two\n\n> quote\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```python\nif a < b:\n    pass"
    )
    prose = show_answer(page, gateway, text)
    drawn = {
        "h2": "Title",
        "strong em": "and",
        "p > code": "a*b*c",
        "ol[start='3'] ul li": "inner",
        "blockquote": "quote",
    }
    for selector, content in (drawn | {"td + td": "2", "a[href='https://x.example/a_(b)']": "a link"}).items():
        expect(prose.locator(selector)).to_have_text(content)
    assert "snake_case_name" in prose.inner_text() and prose.locator("ol > li").count() == 2
    prose.get_by_role("button", name="Copy: python").click()
    expect(prose.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"


def test_an_answer_cannot_run_fetch_or_overflow_anything(gateway, page):
    text = f"{HOSTILE}<script>alert(1)</script> [x](javascript:alert(1)) ![i](https://x.example/i.png)\n\n"
    prose = show_answer(page, gateway, text + ">" * 5000 + "\n\n" + "- " * 3000 + "x\n\n" + "**[" * 2000)
    expect(prose).to_contain_text("<script>alert(1)</script> [x](javascript:alert(1))")
    assert prose.locator("img, script").count() == 0 and prose.locator("a").all_inner_texts() == ["i"]


def test_the_page_asks_for_a_key_shows_a_failover_and_errors_and_can_stop_and_retry(swarm, babbler, page, tmp_path):
    (slow := tmp_path / "slow").touch()
    servers = swarm.serve(babbler, "0:8", "0:8", sabotage=partial(sabotage.slow, slow, 0.05))
    gateway = start_gateway(swarm, babbler, "--api_key", "secret", "--route_timeout", "1")
    gateway.http.headers["Authorization"] = "Bearer secret"
    page.goto(gateway.url)
    expect(page.get_by_role("alert")).to_contain_text("needs a valid API key")
    set_up(page, key="secret", seed=1)
    expect(page.get_by_role("alert")).to_be_hidden()

    send(page, "Hello")
    expect(page.locator("#route")).to_contain_text("0:8 on")
    first, spare = sorted(servers, key=lambda server: server.id[-6:] not in page.locator("#route").inner_text())
    first.kill()
    expect(page.locator("#route")).to_contain_text(f"{spare.id[-6:]} (new)")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("article footer")).to_contain_text(f"moved to 0:8 on …{spare.id[-6:]} · stopped")
    wait_until(lambda: metric(gateway, "running") == 0, "the work to end")

    spare.kill()
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("No working server holds blocks 0:8")
    expect(page.locator("article footer")).to_contain_text("stopped")  # the earlier answer is back
    send(page, "Again")
    expect(page.locator("article .notice")).to_contain_text("No working server holds blocks 0:8")
