import json
import re

import pytest

SPEC = {"campaign": "c", "cluster": "local", "command": "echo {{params.x}}", "arms": {"a ?#%é": {"params": {"x": 1}}}}
ARM = "/api/v1/campaigns/c/arms/a%20%3F%23%25%C3%A9"


@pytest.fixture
def post(api, lab):
    return lambda spec=SPEC, **body: api.post(
        "/api/v1/campaigns", json={"spec": spec, "base_dir": str(lab.project), "hold": True, **body}
    )


def test_submit_answers_201_then_200_then_409(api, post):
    assert [post(dry_run=True).status_code, post().status_code, post().status_code] == [200, 201, 200]
    conflict = post(set=["params.x=2"])
    assert (conflict.status_code, conflict.headers["content-type"]) == (409, "application/problem+json")
    assert "params.x: 1 -> 2" in conflict.json()["detail"]
    assert api.get(ARM).json()["state"] == "held"


def test_a_plan_is_confirmed_only_while_it_stands(api, post, lab):
    planned = post(dry_run=True).json()["fingerprint"]
    edit = lab.write("train.py", "")
    assert (post(confirm=planned).status_code, api.get("/api/v1/arms").json()) == (409, [])
    edit.unlink()
    assert post(confirm=planned).status_code == 201


def test_a_bad_spec_gets_422_with_its_problems(api, post):
    response = post("campaign: c\ncommand: x\narms: {a: {until: soon}}", file="mine.yaml")
    assert (response.status_code, response.json()["status"]) == (422, 422)
    assert response.json()["problems"] == [
        {"file": "mine.yaml", "line": 3, "message": "until: must be a whole number, not 'soon'."}
    ]
    assert api.get("/api/v1/arms").json() == []


@pytest.mark.parametrize(
    "body", [{"base_dir": "relative"}, {"spec": 3}, {"held": True}, {"set": ["x"]}, {"spec": {"arms": []}}]
)
def test_other_bad_bodies_get_422(post, body):
    assert post(**body).status_code == 422


@pytest.mark.parametrize("value", [float("nan"), "\ud800", {"\ud800": 1}], ids=["nan", "half a character", "key"])
def test_values_that_could_not_be_stored_are_refused_in_a_spec(api, lab, value):
    body = json.dumps({"spec": {**SPEC, "params": {"y": value}}, "base_dir": str(lab.project)})
    assert api.post("/api/v1/campaigns", content=body, headers={"Content-Type": "application/json"}).status_code == 422


def test_what_does_not_exist_is_404_and_a_bad_query_is_422(api, post):
    post()
    missing = ("/api/v1/campaigns/c/arms/b", "/api/v1/arms?name=%00", f"{ARM}/logs?rank=1", "/api/v1/nothing")
    bad = (f"{ARM}/updates?cursor=x", f"{ARM}/events?limit=0", f"{ARM}/logs?cursor=../x")
    assert [api.get(path).json()["status"] for path in (*missing, *bad)] == [404] * 4 + [422] * 3


def test_a_bad_parameter_is_named_with_its_value_and_what_is_allowed(api, post):
    sentences = {
        "/api/v1/arms?limit=x": "`limit` must be a whole number, not 'x'.",
        "/api/v1/arms?limit=20000": "`limit` must be at most 10,000, not '20000'.",
        "/api/v1/arms?archived=perhaps": "`archived` must be true or false, not 'perhaps'.",
        "/api/v1/differences?left=a": "`right` is needed.",
        f"{ARM}/logs?rank=-3&before=x": (
            "`before` must be as an earlier answer gave it, not 'x'. `rank` must be at least 0, not '-3'."
        ),
    }
    assert {path: api.get(path).json()["detail"] for path in sentences} == sentences
    state = api.get("/api/v1/overview?state=bogus").json()
    assert re.fullmatch(r"`state` must be ('\w+', )+'\w+' or '\w+', not 'bogus'\.", state["detail"])
    assert state["rejected"] == {"state": "bogus"}
    assert post(3, held=True).json()["detail"] == (
        "`spec` must be an object or text, not 3. `held` is not known here. The API page lists what is."
    )


def test_a_browser_is_led_to_the_page_that_it_means_or_told_that_there_is_none(api):
    def visit(address):
        return api.get(address, headers={"Accept": "text/html"}, follow_redirects=False)

    meant = {
        "/campaigns": "/",
        "/campaigns/?state=failed": "/?state=failed",
        "/submit/": "/submit",
        "/campaigns/c/arms/": "/campaigns/c",
        "/campaigns/c/arms/a%20%3F/?log=1": "/campaigns/c/arms/a%20%3F?log=1",
    }
    assert {address: visit(address).headers["location"] for address in meant} == meant
    assert (visit("/nothing/").status_code, "<h1>Not found</h1>" in visit("/nothing/").text) == (404, True)
    assert "not &#x27;&lt;b&gt;&#x27;" in visit("/api/v1/arms?limit=<b>").text


def test_lists_are_paged_by_link(api, post):
    post({**SPEC, "seeds": list(range(5))})
    pages, url = [], "/api/v1/arms?name=c&limit=2"
    while url:
        response = api.get(url)
        pages.append([arm["name"][-1] for arm in response.json()])
        url = response.links.get("next", {}).get("url")
    assert pages == [["0", "1"], ["2", "3"], ["4"]]


def test_a_request_that_is_too_large_or_too_deep_is_refused(lab, api):
    def post(spec):
        body = f'{{"base_dir": "{lab.project}", "spec": {spec}}}'.encode()
        return api.post("/api/v1/campaigns", content=iter([body]), headers={"Content-Type": "application/json"})

    assert (post(f'"{"x" * 17_000_000}"').status_code, post(f'"{"x" * 5_000_000}"').status_code) == (413, 422)
    assert "deeper than 50" in post('{"a": ' * 100 + "1" + "}" * 100).json()["detail"]
    assert post('{"a": ' * 100_000 + "1" + "}" * 100_000).status_code in (400, 422)
