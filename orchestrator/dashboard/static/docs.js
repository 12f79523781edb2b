// The API's reference, drawn from its OpenAPI document.

import { address, get } from "./api.js";
import { h } from "./dom.js";
import { examples } from "./examples.js";
import { prose } from "./messages.js";
import { card, table } from "./widgets.js";

export default async function docs(main) {
  document.title = "API · trainonce";
  const api = await get("/openapi.json");
  const operations = Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, each]) => ({ path, method, ...each })),
  );
  const groups = [...Map.groupBy(operations, (each) => each.tags[0])].map(([tag, members]) =>
    card(tag, null, members.map(operation)),
  );
  const schemas = Object.entries(api.components.schemas).map(([name, schema]) =>
    h("details", { id: name }, h("summary", {}, h("code", {}, name)), object(schema)),
  );
  const about = [
    "Send a token as ",
    h("code", {}, "Authorization: Bearer TOKEN"),
    ". Errors are ",
    link("ProblemDetails"),
    ". For tools, there is the ",
    h("a", { href: address("/openapi.json") }, "OpenAPI document"),
    ".",
  ];
  main.append(
    h(
      "div.stack",
      {},
      h("div", {}, h("h1", {}, `The API of trainonce ${api.info.version}`), h("p.muted", {}, about)),
      examples(),
      groups,
      card("Objects", null, schemas),
    ),
  );
  const reveal = () => document.getElementById(location.hash.slice(1))?.setAttribute("open", "");
  addEventListener("hashchange", reveal);
  reveal();
  main.dataset.drawn = "";
}

const link = (name) => h("a", { href: `#${name}` }, name);

function typeOf(schema = {}) {
  if (schema.$ref) return link(schema.$ref.split("/").at(-1));
  if (schema.anyOf) return schema.anyOf.map((each, index) => [index > 0 && " or ", typeOf(each)]);
  if (schema.enum || "const" in schema)
    return (schema.enum ?? [schema.const]).map((value) => JSON.stringify(value)).join(" or ");
  if (schema.type === "array") return ["list of ", typeOf(schema.items)];
  return schema.additionalProperties instanceof Object
    ? ["mapping to ", typeOf(schema.additionalProperties)]
    : (schema.format ?? schema.type ?? "anything");
}

function fields(rows) {
  const usual = ({ schema }) =>
    schema.default != null && schema.default.length !== 0 && ` By default, ${JSON.stringify(schema.default)}.`;
  const columns = [
    {
      title: "Name",
      bare: true,
      cell: (each) => [h("code", {}, each.name), each.required && h("span.muted", {}, " required")],
    },
    { title: "Type", class: "wraps", bare: true, cell: (each) => typeOf(each.schema) },
    {
      title: "Meaning",
      class: "wraps",
      bare: true,
      cell: (each) => [prose(each.description ?? each.schema.description), usual(each)],
    },
  ];
  return rows.length > 0 && table("Fields", columns, rows, (each) => each.name);
}

function object(schema) {
  const rows = Object.entries(schema.properties ?? {}).map(([name, each]) => ({
    name,
    schema: each,
    required: schema.required?.includes(name),
  }));
  return [h("p", {}, prose(schema.description)), fields(rows) || h("p", {}, typeOf(schema))];
}

function operation(each) {
  const [[kind, { schema }]] = Object.entries(each.responses["200"].content);
  const body = each.requestBody?.content["application/json"].schema;
  return h(
    "details",
    {},
    h(
      "summary",
      {},
      h("code", {}, h("b", {}, each.method.toUpperCase()), ` ${each.path}`),
      h("div.muted", {}, prose(each.description)),
    ),
    fields(each.parameters ?? []),
    body && h("p", {}, "Takes ", typeOf(body), "."),
    h("p", {}, "Returns ", kind === "application/json" ? typeOf(schema) : h("code", {}, kind), "."),
  );
}
