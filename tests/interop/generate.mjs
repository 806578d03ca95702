// Prints, as JSON, the greedy answer of transformers.js: node generate.mjs FOLDER PROMPT [IMAGE]
import { AutoModelForCausalLM, AutoModelForVision2Seq, AutoProcessor, AutoTokenizer, RawImage } from "@huggingface/transformers";

const [folder, prompt, image] = process.argv.slice(2);
const tokenizer = await AutoTokenizer.from_pretrained(folder);
let inputs = tokenizer(prompt);
if (image) {
  const processor = await AutoProcessor.from_pretrained(folder);
  const messages = [{ role: "user", content: [{ type: "image" }, { type: "text", text: prompt }] }];
  const text = processor.apply_chat_template(messages, { add_generation_prompt: true });
  inputs = await processor(text, [await RawImage.read(image)], { do_image_splitting: false });
}
const model = await (image ? AutoModelForVision2Seq : AutoModelForCausalLM).from_pretrained(folder);
const tokens = await model.generate({ ...inputs, max_new_tokens: 16, do_sample: false });
console.log(JSON.stringify(tokenizer.decode(tokens.tolist()[0].slice(inputs.input_ids.dims[1]), { skip_special_tokens: true })));
