"""The tables of keys, against the makers' own schemas and samples."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from cerco.interchange.mxc.keys import MXC_KEYS
from cerco.interchange.srt.keys import SRT_KEYS

# A folder with the schemas and examples of microsoft/mxc, which are not ours to keep here.
SAMPLES = Path(os.environ.get("CERCO_MXC_SAMPLES", os.devnull))
with_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="CERCO_MXC_SAMPLES is not set")

ZOD_KEYS = """
const { SandboxRuntimeConfigSchema } = await import(process.argv[1]);
function walk(schema, name) {
  const def = schema._def, inner = def.innerType ?? def.schema;
  if (inner) return walk(inner, name);
  if (def.typeName === "ZodObject")
    return Object.entries(schema.shape).flatMap(([key, each]) => walk(each, `${name}.${key}`));
  const entries = def.typeName === "ZodArray" ? walk(def.type, `${name}[]`) : [];
  return entries.length && entries[0] !== `${name}[]` ? entries : [name];
}
console.log(JSON.stringify(walk(SandboxRuntimeConfigSchema, "").map((name) => name.slice(1))));
"""


def keys_in_schema(node, root, name=""):
    if "$ref" in node:
        node = root["definitions"][node["$ref"].rpartition("/")[2]]
    found = set()
    for each in (*node.get("anyOf", ()), *node.get("oneOf", ())):
        found |= keys_in_schema(each, root, name)
    if "items" in node:
        found |= keys_in_schema(node["items"], root, f"{name}[]")
    for key, each in node.get("properties", {}).items():
        inner = f"{name}.{key}".lstrip(".")
        found |= keys_in_schema(each, root, inner) or {inner}
    return found


def keys_in_types(text):
    bodies = dict(
        re.findall(r"^export (?:interface|type) (\w+) (?:= )?\{(.*?)^\}", text, re.M | re.S)
    )

    def walk(kind, above):
        for key, inner, brackets in re.findall(
            r"^ {4}([\w$]+)\??: (\w+)(\[\])?", bodies[kind], re.M
        ):
            yield from walk(inner, f"{above}{key}{brackets}.") if inner in bodies else [above + key]

    return {key for kind in bodies if kind.endswith("Request") for key in walk(kind, "")}


@with_samples
def test_every_key_of_mxcs_schemas_is_accounted_for():
    schemas = [json.loads(file.read_bytes()) for file in SAMPLES.glob("mxc-config.schema.*.json")]
    keys = {key for schema in schemas for key in keys_in_schema(schema, schema)}
    assert "network.egress.allow[].to[].cidr" in keys
    assert not keys - MXC_KEYS.keys.keys()


@with_samples
def test_mxcs_examples_import_with_no_unknown_key(bench):
    results = [bench.convert(file.read_bytes()) for file in SAMPLES.glob("[0-9]*.json")]
    assert any(not result.losses for result in results)
    assert not any("does not know" in result.losses for result in results)


@pytest.mark.peers
@pytest.mark.parametrize("version", ["v0_9_0_alpha", "v1_0_0"])
def test_every_key_of_mxcs_types_is_accounted_for(package, version):
    types = package("@microsoft/mxc-sdk") / f"dist/generated/{version}/wire.d.ts"
    keys = keys_in_types(types.read_text())
    assert {"wslc.portMappings[].windowsPort", "isolationSession.provision.appId"} <= keys
    assert not keys - MXC_KEYS.keys.keys()


@pytest.mark.peers
def test_the_keys_of_srts_schema_are_those_accounted_for(package, need):
    schema = package("@anthropic-ai/sandbox-runtime") / "dist/sandbox/sandbox-config.js"
    command = [need("node"), "--input-type=module", "-e", ZOD_KEYS, schema]
    keys = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "network.allowedDomains" in keys and not set(keys) - SRT_KEYS.keys.keys()
