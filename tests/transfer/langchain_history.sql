-- A dump of what SQLChatMessageHistory, from langchain-community 0.4.2, wrote.
BEGIN TRANSACTION;
CREATE TABLE message_store (
	id INTEGER NOT NULL, 
	session_id TEXT, 
	message TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "message_store" VALUES(1,'alice','{"type": "human", "data": {"content": "Where is ORD-7731?", "additional_kwargs": {}, "response_metadata": {}, "type": "human", "name": null, "id": "lc_5c5dcab9-9251-4a91-beb5-5f99d1c8dd76"}}');
INSERT INTO "message_store" VALUES(2,'bob','{"type": "human", "data": {"content": "Hello", "additional_kwargs": {}, "response_metadata": {}, "type": "human", "name": null, "id": "lc_6468d9fc-df97-43e6-9e4f-05d040a77448"}}');
INSERT INTO "message_store" VALUES(3,'alice','{"type": "ai", "data": {"content": "", "additional_kwargs": {}, "response_metadata": {}, "type": "ai", "name": null, "id": "run-1", "tool_calls": [{"name": "track", "args": {"order": "ORD-7731"}, "id": "call_1", "type": "tool_call"}], "invalid_tool_calls": [], "usage_metadata": null}}');
INSERT INTO "message_store" VALUES(4,'alice','{"type": "tool", "data": {"content": "In York.", "additional_kwargs": {}, "response_metadata": {}, "type": "tool", "name": null, "id": "lc_d18ae444-73bb-4741-8597-fddb27b53fc7", "tool_call_id": "call_1", "artifact": null, "status": "success"}}');
COMMIT;
