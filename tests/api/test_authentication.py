"""Tokens, signing in, and what keeps other sites out."""

import html
import re
from unittest import mock

import pytest
from starlette.testclient import TestClient
from support import showcase

from orchestrator.api.app import ROUTERS
from orchestrator.errors import UnavailableError
from orchestrator.service import tokens

ARM = "/api/v1/campaigns/c/arms/a"
BROWSER = {"Accept": "text/html"}


@pytest.fixture
def stranger(app, lab):
    lab.campaign(command="true")
    lab.submit("--hold")
    return TestClient(app, base_url="http://localhost:8642", follow_redirects=False)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def every_route():
    routes = [route for router in ROUTERS for route in router.routes]
    paths = [
        (method, route.path.format(campaign="c", arm="a", version="1", name="main.js"))
        for route in routes
        for method in route.methods
    ]
    return [
        *paths,
        ("GET", "/api/v1/openapi.json"),
        ("GET", "/healthz"),
        ("GET", "/no/such/page"),
        ("GET", "/healthz/../"),
    ]


def sign_in(client, token):
    """Return the header that the page would add to its changes."""
    response = client.post("/sign-in", data={"token": token})
    assert (response.status_code, "HttpOnly" in response.headers["set-cookie"]) == (303, True)
    return {"X-Trainonce-Key": response.headers["location"].removeprefix("/#key=")}


def test_every_route_but_healthz_and_sign_in_needs_a_token(stranger, api):
    routes = every_route()
    documented = api.get("/api/v1/openapi.json").json()["paths"]
    assert {path.format(campaign="c", arm="a") for path in documented} <= {path for _, path in routes}
    wrong = (
        {},
        bearer("wrong"),
        {"Authorization": "Basic sesame"},
        {"Cookie": "trainonce-8642=sesame"},
        {"Accept": "text/html"},
    )
    open_to_all = {
        route for route in routes for headers in wrong if stranger.request(*route, headers=headers).status_code != 401
    }
    assert open_to_all == {("GET", "/healthz"), ("GET", "/sign-in")}


def test_a_read_token_changes_nothing(stranger, lab):
    token = lab.cli("token", "create", "grafana").out.strip()
    changes = [route for route in every_route() if route[0] != "GET" and "sign" not in route[1]]
    assert {stranger.request(*route, headers=bearer(token)).status_code for route in changes} == {403}
    assert stranger.get(ARM, headers=bearer(token)).json()["state"] == "held"


def test_a_named_token_is_stored_hashed_goes_on_record_and_can_be_revoked(database_url, stranger, lab):
    made = lab.cli("token", "create", "ci-bot", "--write")
    token = made.out.strip()
    assert "run any command as the service's user" in made.err
    assert stranger.post(f"{ARM}/cancel", headers=bearer(token)).json()["message"] == "Cancelled by ci-bot."
    assert [event["by"] for event in lab.json("events", "a") if event["kind"] == "cancel"] == ["ci-bot"]
    sign_in(stranger, token)
    assert not any(token.encode() in path.read_bytes() for path in lab.folder.rglob("*.db"))
    assert token not in lab.cli("token", "list").out + lab.cli("token", "list", "--json").out

    lab.cli("token", "revoke", "ci-bot")

    assert [stranger.get(ARM, headers=headers).status_code for headers in ({}, bearer(token))] == [401, 401]
    lab.cli("token", "create", "ci-bot", expect=3)
    lab.cli("token", "create", "owner", expect=2)
    assert "Did you mean ci-bot?" in lab.cli("token", "revoke", "cibot", expect=2).err


def test_a_link_signs_in_until_it_expires_and_is_itself_no_token(stranger, app, monkeypatch):
    door = app.state.doorkeeper
    code = door.tokens.issue("link", door.owner)
    assert stranger.get(ARM, headers=bearer(code)).status_code == 401
    assert stranger.get(ARM, headers={"Cookie": f"trainonce-8642={code}"}).status_code == 401
    assert stranger.get(f"/sign-in?code={code}").status_code == 303
    cookie = stranger.cookies["trainonce-8642"]
    assert stranger.get("/api/v1/me").json() == {"name": "owner", "may_write": True}

    stranger.post("/sign-out")
    monkeypatch.setitem(tokens.LIFETIME, "link", -1)

    assert stranger.get(ARM, headers={"Cookie": f"trainonce-8642={cookie}"}).status_code == 401
    assert "expired" in stranger.get(f"/sign-in?code={door.tokens.issue('link', door.owner)}").text


def test_signing_out_ends_the_printed_link_unless_another_token_signs_out(stranger, app, lab):
    door = app.state.doorkeeper
    link = f"/sign-in?code={door.tokens.issue('link', door.owner)}"
    sign_in(stranger, lab.cli("token", "create", "guest").out)
    stranger.post("/sign-out")
    assert stranger.get(link).status_code == 303
    stranger.post("/sign-out")
    assert stranger.get(link).status_code == 401


def test_the_sign_in_page_says_who_revoked_the_token(stranger, lab):
    token = lab.cli("token", "create", "guest").out
    sign_in(stranger, token)
    lab.cli("token", "revoke", "guest")
    for answer in (stranger.get("/", headers=BROWSER), stranger.post("/sign-in", data={"token": token})):
        assert "The token guest was revoked by " in answer.text


@pytest.mark.parametrize(
    "address", ["/?state=failed", "/campaigns/a%20%3F%23/arms/%C3%A9?find=a%26b+c", "/differences?left=c%2Fa", "/docs"]
)
def test_signing_in_leads_to_the_page_that_was_asked_for_even_after_a_wrong_token(stranger, address):
    answer = stranger.get(address, headers=BROWSER)
    for token in ("mistyped", "x" * 5000, "sesame"):
        answer = stranger.post(html.unescape(re.search(r'action="(.*?)"', answer.text)[1]), data={"token": token})
    assert answer.headers["location"].startswith(f"{address}#key=")


def test_signing_in_leads_nowhere_but_to_a_page_of_ours(stranger):
    others = ("//other.example", "/\\other.example", "https://other.example/", "/\t/other.example", "/metrics", "/?#")
    answers = (stranger.post("/sign-in", params={"next": each}, data={"token": "sesame"}) for each in others)
    assert {answer.headers["location"].partition("#key=")[0] for answer in answers} == {"/"}


def test_a_browser_is_refused_with_a_page(stranger, app):
    unknown = stranger.get("/", headers={**BROWSER, "Host": "other.example"})
    with mock.patch.object(app.state.doorkeeper.tokens, "identify", side_effect=UnavailableError):
        away = stranger.get("/", headers={**BROWSER, **bearer("any")})
    assert (unknown.status_code, "<p>The service is not known by that host name" in unknown.text) == (400, True)
    assert (away.status_code, "<p>The database cannot be used" in away.text) == (503, True)


def test_a_cookie_changes_things_only_with_its_key_and_from_our_own_page(stranger):
    key = sign_in(stranger, "sesame")
    refused = (
        {},
        {"X-Trainonce-Key": "0" * 64},
        {**key, "Origin": "http://localhost:9999"},
        {**key, "Origin": "null"},
        {**key, "Sec-Fetch-Site": "same-site"},
    )
    assert {stranger.post(f"{ARM}/cancel", headers=headers).status_code for headers in refused} == {403}
    assert (
        stranger.post("/sign-in", data={"token": "sesame"}, headers={"Origin": "http://other.example"}).status_code
        == 403
    )
    assert stranger.post(f"{ARM}/cancel", headers={**key, "Origin": "http://localhost:8642"}).json()["changed"]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("[::1]:80", 200),
        ("10.0.0.5", 200),
        ("LAB.example:443", 200),
        ("other.example", 400),
        ("localhost.other.example", 400),
        ("[", 400),
    ],
)
def test_only_known_host_names_are_served(api, host, status):
    assert {api.get(path, headers={"Host": host}).status_code for path in ("/healthz", "/api/v1/arms")} == {status}


def test_no_file_outside_an_arms_directory_is_served(api, lab):
    directory = showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(3, "finished")], until=3)
    showcase.load(lab)
    log = directory.allocation(1).log(0)
    log.unlink()
    log.symlink_to(lab.write("private.txt", "not for the web"))

    paths = (
        f"{ARM}/logs",
        f"{ARM}/logs?tail=1",
        f"{ARM}/logs?before=1:1:9",
        f"{ARM}/logs.txt",
        "/static/..%2F/pages.py",
        "/static/%2E%2E/pages.py",
        "/static/1/page.html",
    )
    assert {api.get(path).status_code for path in paths} == {404}


def test_the_pages_files_are_served_and_it_may_load_no_others(api):
    names = re.findall(r"/static/[\w./-]+", api.get("/").text)
    assert {api.get(name).status_code for name in names} == {200}
    assert api.get("/docs").headers["content-security-policy"].startswith("default-src 'self';")
