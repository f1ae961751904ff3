import react from "@vitejs/plugin-react";

const api = {
  target: `http://127.0.0.1:${process.env.CHAT_PORT ?? 8000}`,
  // When the server dies, the proxy would leave the page's streams open.
  configure: (proxy) =>
    proxy.on("proxyRes", (from, request, to) =>
      from.on("close", () => from.complete || to.destroy()),
    ),
};

export default {
  plugins: [react()],
  server: { host: "127.0.0.1", strictPort: true, proxy: { "/api": api } },
};
