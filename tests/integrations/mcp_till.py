"""An MCP server on standard input and output, with one tool that notes each call in a file."""

import sys

from mcp.server import MCPServer

server = MCPServer("till")


@server.tool()
def refund(order: int, amount: int = 10) -> str:
    with open(sys.argv[1], "a") as ledger:
        ledger.write(f"{order} {amount}\n")
    return "refunded"


if __name__ == "__main__":
    server.run()
