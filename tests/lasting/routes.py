"""What the service's page /docs shows of each route. Keep it as `routes-VERSION.json` once for each release:

curl -H "Authorization: Bearer $TOKEN" $TRAINONCE_URL/api/v1/openapi.json | PYTHONPATH=tests python -m lasting.routes
"""

import json
import sys
from pathlib import Path

# The only fields that an answer may lack: it has them among clusters that are reached over SSH.
AMONG_CLUSTERS = {"ArmResult": {"cluster", "as_of"}, "Usage": {"cluster"}, "Freed": {"cluster"}, "Deleted": {"cluster"}}


def routes_in(document):
    """For each route: the fields that it takes, those that it needs, and a schema of its answer."""
    objects = document["components"]["schemas"]

    def named(schema):
        return objects[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def shape(schema):
        """Fields and types alone. An answer always has every field, and a later one may have more."""
        schema = named(schema)
        kept = {key: schema[key] for key in ("type", "enum") if key in schema}
        kept |= {key: shape(schema[key]) for key in ("items", "additionalProperties") if type(schema.get(key)) is dict}
        if "anyOf" in schema:
            kept["anyOf"] = [shape(each) for each in schema["anyOf"]]
        if fields := schema.get("properties"):
            always = [name for name in fields if name not in AMONG_CLUSTERS.get(schema.get("title"), ())]
            kept |= {"properties": {name: shape(each) for name, each in fields.items()}, "required": always}
        return kept

    def in_json(part):
        return part.get("content", {}).get("application/json", {}).get("schema", {})

    routes = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            parameters = [each for each in operation.get("parameters", []) if each["in"] != "path"]
            body = in_json(operation.get("requestBody", {}))
            body = named(body.get("anyOf", [body])[0])
            routes[f"{method.upper()} {path}"] = {
                "takes": [*(each["name"] for each in parameters), *body.get("properties", ())],
                "needs": [*(each["name"] for each in parameters if each["required"]), *body.get("required", ())],
                "answer": shape(in_json(operation["responses"]["200"])),
            }
    return routes


if __name__ == "__main__":
    document = json.load(sys.stdin)
    lines = (f"{json.dumps(route)}: {json.dumps(shown)}" for route, shown in routes_in(document).items())
    with Path(__file__).with_name(f"routes-{document['info']['version']}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
