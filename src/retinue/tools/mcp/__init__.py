"""The tools of an MCP server. The SDK is loaded when a run first needs a server."""

from retinue.tools.mcp.server import McpServer as McpServer
