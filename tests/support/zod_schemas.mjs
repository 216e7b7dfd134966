// Writes zod_schemas.json. In a folder with `npm install zod zod-to-json-schema` and a copy of this:
//     node zod_schemas.mjs > zod_schemas.json
import * as z from "zod";
import * as z3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const tagged = (tag) => [
  z.object({ kind: tag("cat"), lives: z.int().optional() }),
  z.object({ kind: tag("dog"), tricks: z.array(z.string()).optional() }),
];
const tree = z.object({ name: z.string(), get children() { return z.array(tree).max(2); } });
const shared = z3.object({ x: z3.number() });
const uuid = "3f2b8c1e-9d4a-4f6b-8a2e-1c5d7e9f0a3b";

// Each type, and values that must stay possible.
export const types = {
  email: [z.email(), "a.b@example.org"],
  shortEmail: [z.email().min(5).max(100), "a.b@example.org"],
  uuid: [z.uuid(), uuid],
  url: [z.url(), "https://example.org/a?b=1"],
  hostname: [z.hostname(), "a.example.org"],
  emoji: [z.emoji(), "😀"],
  base64: [z.base64(), "aGk=", ""],
  base64url: [z.base64url(), "aGk"],
  ipv4: [z.ipv4(), "10.0.0.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidrv4: [z.cidrv4(), "10.0.0.0/8"],
  e164: [z.e164(), "+15555550100"],
  iban: [z.iban(), "GB82WEST12345698765432"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "09:30"],
  datetime: [z.iso.datetime({ offset: true }), "2024-05-01T09:30:00+02:00"],
  duration: [z.iso.duration(), "P1DT2H", "P2W"],
  affixes: [z.string().startsWith("a.").endsWith("z").includes("q").max(12), "a.qz"],
  int: [z.int(), 9007199254740991, -1],
  float32: [z.float32(), -1.5],
  float64: [z.float64(), 1234.5],
  positive: [z.number().positive().lt(1), 0.25],
  steps: [z.int().multipleOf(5).min(10).max(100), 10, 100],
  literals: [z.literal(["a", 1, true, null]), "a", 1, true, null],
  nullable: [z.enum(["a", "b"]).nullable(), "b", null],
  template: [z.templateLiteral([z.int(), z.enum(["px", "em"])]), "12px"],
  tuple: [z.tuple([z.string(), z.int()], z.boolean()), ["a", 1, true]],
  record: [z.record(z.string(), z.int()), { a: 1, "b c": 2 }],
  enumRecord: [z.record(z.enum(["a", "b"]), z.int()), { a: 1, b: 2 }],
  partialRecord: [z.partialRecord(z.enum(["a", "b"]), z.int()), { b: 2 }, {}],
  uuidRecord: [z.record(z.uuid(), z.boolean()), { [uuid]: true }],
  shortKeys: [z.record(z.string().min(1).max(3), z.null()), { abc: null }],
  catchall: [z.object({ a: z.string() }).catchall(z.int()), { a: "x", more: 1 }],
  loose: [z.looseObject({ a: z.string() }), { a: "x", more: [] }],
  never: [z.object({ a: z.int(), b: z.never().optional() }), { a: 1 }],
  union: [z.discriminatedUnion("kind", tagged(z.literal)), { kind: "dog", tricks: ["sit"] }],
  defaultTags: [
    z.discriminatedUnion("kind", tagged((name) => z.literal(name).prefault(name))),
    { kind: "cat", lives: 9 },
  ],
  xor: [z.xor([z.string(), z.int()]), "a", 1],
  tree: [tree, { name: "a", children: [{ name: "b", children: [] }] }],
  json: [z.json(), { a: [1, { b: null }] }],
  v3Email: [z3.string().email(), "a.b@example.org"],
  v3Shared: [z3.object({ a: shared, b: shared.optional() }), { a: { x: 1 }, b: { x: 2 } }],
  v3Optional: [z3.array(z3.string().optional()), ["a"]],
  v3Tuple: [z3.tuple([z3.string(), z3.number()]), ["a", 1]],
  v3Both: [
    z3.intersection(z3.object({ a: z3.string() }), z3.object({ b: z3.number() })),
    { a: "x", b: 1 },
  ],
};

const lines = Object.entries(types).map(([name, [type, ...examples]]) => {
  const schema = name.startsWith("v3")
    ? zodToJsonSchema(type, { emailStrategy: "pattern:zod" })
    : z.toJSONSchema(type, { io: "input" });
  return `${JSON.stringify(name)}: ${JSON.stringify({ schema, examples })}`;
});
console.log(`{\n${lines.join(",\n")}\n}`);
