const spec = await (await fetch("openapi.json")).json();
spec.servers = [{ url: new URL(".", location).href }]; // a proxy may put the server under a path
SwaggerUIBundle({
  spec,
  dom_id: "#docs",
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // which would send the server's address to swagger.io
});
