// OpenAI's SDK for JavaScript as a server's client. It reads and answers lines as frameworks.py does.
import { createInterface } from "node:readline";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const { chat, embeddings } = new OpenAI({ baseURL: process.argv.at(-1), apiKey: "unused" });
const options = { model: "chat", temperature: 0, max_completion_tokens: 300 };
const Port = z.object({ is_open: z.boolean(), side: z.enum(["north", "south"]) });
const parameters = z.object({ port: z.string(), days: z.number() });
const tools = [zodFunction({ name: "tide", description: "Gives high water.", parameters })];

const methods = {
  chat: async (messages) => (await chat.completions.create({ ...options, messages })).choices[0].message.content,

  async stream(messages) {
    const pieces = [];
    const stream = chat.completions.stream({ ...options, messages });
    await stream.on("content", (piece) => pieces.push(piece)).done();
    return pieces;
  },

  async use_tools(messages, isStreamed) {
    const request = { ...options, messages, tools };
    const completion = isStreamed ? chat.completions.stream(request).finalChatCompletion() : chat.completions.parse(request);
    const { message } = (await completion).choices[0];
    const results = message.tool_calls.map(({ id }) => ({ role: "tool", tool_call_id: id, content: "06:10" }));
    await chat.completions.create({ ...request, messages: [...messages, message, ...results] });
    return message.tool_calls.map(({ id, function: called }) => [id, called.name, called.parsed_arguments]);
  },

  async structured(messages) {
    const request = { ...options, messages, response_format: zodResponseFormat(Port, "Port") };
    return (await chat.completions.parse(request)).choices[0].message.parsed;
  },

  embed: async (input) => (await embeddings.create({ model: "search", input })).data.map((item) => [...item.embedding]),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [method, ...args] = JSON.parse(line);
  const answer = await methods[method](...args).then(
    (result) => ({ result }),
    (error) => ({ error: String(error) }),
  );
  console.log(JSON.stringify(answer));
}
