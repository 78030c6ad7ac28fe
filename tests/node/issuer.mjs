// A real authorization server on loopback, for the resource in argv. It prints its address, and its user always agrees.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider, { errors } from "oidc-provider";

// A port, and the callback of a proxy that signs users in, may follow the resource.
const [resource, port = 0, callback = "http://127.0.0.1/unused"] = process.argv.slice(2);
const scope = "base db:read db:write";
const profile = { email: "ada@ops.example.com", email_verified: true };
const server = createServer();
await new Promise((done) => server.listen(Number(port), "127.0.0.1", done));
const issuer = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(issuer, {
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  cookies: { keys: ["for tests"] },
  clients: [
    { client_id: "robot", client_secret: "its secret", grant_types: ["client_credentials"], response_types: [], redirect_uris: [] },
    { client_id: "proxy", client_secret: "for-tests", redirect_uris: [callback] },
  ],
  // A registration would otherwise pin the first scope, and no step-up could widen it.
  extraClientMetadata: { properties: ["scope"], validator: (_, __, ___, metadata) => void delete metadata.scope },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId, ...profile }) }),
  claims: { email: ["email", "email_verified"] },
  conformIdTokenClaims: false,
  extraTokenClaims: (_, token) => (token.accountId ? profile : {}),
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      useGrantedResource: () => true,
      getResourceServerInfo(_, asked) {
        if (asked !== resource) throw new errors.InvalidTarget();
        return { scope, accessTokenFormat: "jwt" };
      },
    },
  },
});

async function agree(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: "ada", clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  grant.addResourceScope(resource, params.scope);
  await provider.interactionFinished(request, response, { login: { accountId: "ada" }, consent: { grantId: await grant.save() } });
}

const serve = provider.callback();
server.on("request", (request, response) => (request.url.startsWith("/interaction/") ? agree : serve)(request, response));
console.log(`issuer ${issuer}`);
