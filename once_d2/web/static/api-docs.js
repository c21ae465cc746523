// The OpenAPI schema as a page.

import { $, createElement } from "./dom.js";

const { paths, components } = await (await fetch("openapi.json")).json();

function formatType(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  const alternatives = schema.enum ?? (schema.anyOf ?? schema.oneOf)?.map(formatType);
  if (alternatives) return alternatives.join(" | ");
  if (schema.type === "array") return `[${schema.prefixItems?.map(formatType).join(", ") ?? `${formatType(schema.items)}, …`}]`;
  return schema.const ?? schema.type;
}

function addEntry(title, description, rows) {
  const terms = rows.flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]);
  $("routes").append(createElement("h3", {}, title), createElement("p", {}, description ?? ""), createElement("dl", {}, ...terms));
}

const describeField = (name, schema) => [name, [formatType(schema), schema.description].filter(Boolean).join(": ")];
const describeContent = (name, body) =>
  Object.entries(body?.content ?? {}).map(([kind, { schema }]) => [name, schema ? formatType(schema) : kind]);

for (const [path, methods] of Object.entries(paths)) {
  for (const [method, route] of Object.entries(methods)) {
    addEntry(`${method.toUpperCase()} ${path}`, route.description ?? route.summary, [
      ...(route.parameters ?? []).map(({ name, schema }) => describeField(`?${name}`, schema)),
      ...describeContent("body", route.requestBody),
      ...describeContent("returns", route.responses[200]),
    ]);
  }
}
for (const [name, { properties }] of Object.entries(components.schemas)) {
  if (!name.endsWith("ValidationError")) addEntry(name, "", Object.entries(properties).map((each) => describeField(...each)));
}
