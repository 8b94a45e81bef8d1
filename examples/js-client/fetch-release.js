// Prints a model's newest release as JSON, once its signature is verified. See docs/releases.md.
// Usage: node fetch-release.js network.json MODEL
import { readFileSync } from 'node:fs'
import { call, dial, startNode } from './rpc.js'
import { advance, check, open, readNetworkFile } from './trust.js'

async function fetchRelease (connection, shipped, model) {
  const { bundle } = await call(connection, 'net.sync', { network: shipped.network })
  const trust = bundle ? advance(shipped, bundle) : shipped
  const { news } = await call(connection, 'releases/pull/1', {})
  const releases = news.filter(each => each.release).map(each => open(each.release, trust.releaseKey, 'release', trust.network))
  const release = releases.find(each => each.model === model)
  check(release, `it has no release of ${model}`)
  check(release.epoch === trust.epoch, `the release is of epoch ${release.epoch}, not ${trust.epoch}`)
  return release
}

async function main (networkFile, model) {
  check(networkFile && model, 'usage: node fetch-release.js network.json MODEL')
  const trust = readNetworkFile(readFileSync(networkFile, 'utf8'))
  const node = await startNode()
  try {
    for (const edge of trust.charter.members.filter(member => member.role === 'edge' && member.addresses?.length)) {
      try {
        const { epoch, number, plan, signatures } = await fetchRelease(await dial(node, edge), trust, model)
        const inputs = plan.stable && signatures[plan.stable].inputs
        return { model, epoch, number, stable: plan.stable, inputs, edge: edge.name }
      } catch (error) {
        console.error(`${edge.name}: ${error.message}`)
      }
    }
    throw new Error('no edge gave a genuine release')
  } finally {
    await node.stop()
  }
}

try {
  console.log(JSON.stringify(await main(...process.argv.slice(2)), null, 2))
} catch (error) {
  console.error(error.message)
  process.exitCode = 1
}
