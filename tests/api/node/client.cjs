// Uses OpenAI's Node client against the base URL in the first argument, and prints what it got as JSON.
const { OpenAI, BadRequestError } = require("openai");

async function main() {
  const { chat, models } = new OpenAI({ baseURL: process.argv[2], apiKey: "unused", maxRetries: 0 });
  const model = (await models.list()).data[0].id;
  const messages = [{ role: "user", content: "What is the capital of France?" }];
  const request = { model, messages, temperature: 0, max_tokens: 40 };
  const parameters = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"] };
  const tools = [{ type: "function", function: { name: "weather", parameters, strict: true } }];
  const forced = { ...request, tools, tool_choice: "required", parallel_tool_calls: false };

  const whole = (await chat.completions.create(request)).choices[0].message.content;
  const streamed = await chat.completions.stream(request).finalContent();
  const call = (await chat.completions.stream(forced).finalMessage()).tool_calls[0].function;
  const refusal = await chat.completions.create({ ...request, top_p: 2 }).catch((error) => error);
  console.log(JSON.stringify({ whole, streamed, call, refused: refusal instanceof BadRequestError && refusal.param }));
}

main();
