import OpenAI from "openai";

const stream = await new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none" }).chat.completions.create({
  ...JSON.parse(process.argv[3]),
  stream: true,
});
for await (const part of stream) process.stdout.write(part.choices[0]?.delta?.content ?? "");
