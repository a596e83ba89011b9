// The certified oidc-provider package on loopback, with its own login and consent pages. Any
// password will do, and a person's group is the part of their name before the hyphen.
// Arguments: the package's folder, the port, the redirect address and the client's secret.
import { createRequire } from "node:module";

const [folder, port, redirect, secret] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));

new Provider(`http://localhost:${port}`, {
  clients: [{ client_id: "gateway", client_secret: secret, redirect_uris: [redirect] }],
  claims: { openid: ["sub"], profile: ["groups"], email: ["email"] },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, groups: [sub.split("-")[0]] }) }),
}).listen(Number(port), "127.0.0.1", () => console.log("ready"));
